// Moves, and integer, bit and predicate instructions.
#include "decoder.hpp"

namespace {

Handler decode_move(Decoder& op) {
  op.instruction.kind = Instruction::MOVE;
  Type type = op.take_type();
  Slots targets = op.group(0), sources = op.group(1);
  if (targets.size() == sources.size()) return lanewise(op, [](u64 a) { return a; });
  Type part{Type::UNSIGNED, type.bits / std::max(targets.size(), sources.size())};
  return [=](Warp& warp, Mask lanes) {
    Register packed{};
    for (size_t i = 0; i < sources.size(); ++i)
      for (int lane = 0; lane < LANES; ++lane) {
        u64 value = warp[sources[i]][lane];
        packed[lane] |= sources.size() == 1 ? value : part.truncate(value) << i * part.bits;
      }
    for (int target : targets) {
      warp.write(target, lanes, packed);
      for (u64& value : packed) value >>= part.bits;
    }
    return true;
  };
}

Handler decode_multiply(Decoder& op, Type type) {
  auto with_addend = [&](auto product) {
    if (op.is("mul")) return lanewise(op, product);
    return lanewise(op, [=](u64 a, u64 b, u64 c) { return product(a, b) + c; });
  };
  if (op.take("lo") || op.take("wide"))
    return with_addend([=](u64 a, u64 b) { return type.extend(a) * type.extend(b); });
  require(op.take("hi"));
  return with_addend([=](u64 a, u64 b) -> u64 {
    if (type.kind == Type::SIGNED)
      return __int128(i64(type.extend(a))) * i64(type.extend(b)) >> type.bits;
    return (unsigned __int128)type.extend(a) * type.extend(b) >> type.bits;
  });
}

Handler decode_divide(Decoder& op, Type type) {
  return lanewise(op, [=, remainder = op.is("rem")](u64 a, u64 b) -> u64 {
    a = type.extend(a), b = type.extend(b);
    if (b == 0) return POISON;
    if (type.kind == Type::UNSIGNED) return remainder ? a % b : a / b;
    if (i64(b) == -1) return remainder ? 0 : -a;  // the host would trap on overflow
    return remainder ? i64(a) % i64(b) : i64(a) / i64(b);
  });
}

Handler decode_integer_conversion(Decoder& op, Type to) {
  Type from = op.take_type();
  if (!op.take("sat")) return lanewise(op, [=](u64 a) { return to.extend(from.extend(a)); });
  __int128 high = to.truncate(~0ull) >> (to.kind == Type::SIGNED);
  __int128 low = to.kind == Type::SIGNED ? -high - 1 : 0;
  return lanewise(op, [=](u64 a) -> u64 {
    a = from.extend(a);
    return std::clamp(from.kind == Type::SIGNED ? __int128(i64(a)) : __int128(a), low, high);
  });
}

u64 low_bits(u64 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }
u64 bit_length(u64 value) { return value ? 64 - __builtin_clzll(value) : 0; }

u64 shift_right(Type type, u64 value, u64 count) {
  value = type.extend(value);
  if (type.kind == Type::SIGNED) return i64(value) >> std::min<u64>(count, 63);
  return count > 63 ? 0 : value >> count;
}

u64 permute_bytes(u64 a, u64 b, u64 selector) {
  u64 bytes = b << 32 | u32(a);
  auto pick = [&](int position) {
    u64 nibble = selector >> 4 * position, byte = bytes >> 8 * (nibble & 7) & 0xff;
    return (nibble & 8 ? -(byte >> 7) & 0xff : byte) << 8 * position;
  };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

u64 look_up_bits(u64 a, u64 b, u64 c, u64 table) {
  auto row = [&](int i) { return -(table >> i & 1); };
  auto select = [](u64 bits, u64 one, u64 zero) { return (bits & one) | (~bits & zero); };
  auto half = [&](int i) {
    return select(b, select(c, row(i + 3), row(i + 2)), select(c, row(i + 1), row(i)));
  };
  return select(a, half(4), half(0));
}

Handler decode_bit_field(Decoder& op, Type type) {
  auto amount = [clamp = op.choose({"wrap", "clamp"}) == 1](u64 count) -> u64 {
    return clamp ? std::min(u32(count), 32u) : count & 31;
  };
  if (op.is("shf"))
    return lanewise(op, [=, left = op.choose({"r", "l"}) == 1](u64 a, u64 b, u64 c) {
      return (b << 32 | u32(a)) >> (left ? 32 - amount(c) : amount(c));
    });
  if (op.is("bmsk"))
    return lanewise(op, [=](u64 a, u64 b) { return low_bits(amount(b)) << amount(a); });
  if (op.is("szext"))
    return lanewise(
        op, [=](u64 a, u64 b) { return amount(b) ? Type{type.kind, amount(b)}.extend(a) : 0; });
  if (op.is("bfe"))
    return lanewise(op, [=](u64 a, u64 start, u64 length) {
      Type field{type.kind, std::min<u64>(u8(length), 64)};
      return field.bits ? field.extend(shift_right(type, a, u8(start))) : 0;
    });
  if (op.is("bfi"))
    return lanewise(op, [](u64 a, u64 b, u64 start, u64 length) {
      if (u8(start) > 63) return b;
      u64 field = low_bits(u8(length)) << u8(start);
      return (b & ~field) | (a << u8(start) & field);
    });
  if (op.is("bfind"))
    return lanewise(op, [=, as_shift = op.take("shiftamt")](u64 a) {
      a = type.extend(a);
      u64 length = bit_length(type.kind == Type::SIGNED && i64(a) < 0 ? ~a : a);
      return as_shift && length ? type.bits - length : length - 1;
    });
  if (op.is("brev"))
    return lanewise(op, [=](u64 a) {
      u64 reversed = 0;
      for (u64 bit = 0; bit < type.bits; ++bit) reversed = reversed << 1 | (a >> bit & 1);
      return reversed;
    });
  if (op.is("clz"))
    return lanewise(op, [=](u64 a) { return type.bits - bit_length(type.truncate(a)); });
  if (op.is("popc"))
    return lanewise(op, [=](u64 a) { return __builtin_popcountll(type.truncate(a)); });
  return {};
}

}  // namespace

Handler decode_integer(Decoder& op) {
  if (op.is("mov")) return decode_move(op);
  Type type = op.take_type();
  if (op.is("selp")) return lanewise(op, [](u64 a, u64 b, u64 c) { return c & 1 ? a : b; });
  require(type.is_integer());
  if (op.is("cvt")) return decode_integer_conversion(op, type);
  if (op.is("mul") || op.is("mad")) return decode_multiply(op, type);
  if (op.is("div") || op.is("rem")) return decode_divide(op, type);
  if (op.is("add")) return lanewise(op, [](u64 a, u64 b) { return a + b; });
  if (op.is("sub")) return lanewise(op, [](u64 a, u64 b) { return a - b; });
  if (op.is("and")) return lanewise(op, [](u64 a, u64 b) { return a & b; });
  if (op.is("or")) return lanewise(op, [](u64 a, u64 b) { return a | b; });
  if (op.is("xor")) return lanewise(op, [](u64 a, u64 b) { return a ^ b; });
  if (op.is("not")) return lanewise(op, [](u64 a) { return ~a; });
  if (op.is("neg")) return lanewise(op, [](u64 a) { return -a; });
  if (op.is("abs")) return lanewise(op, [=](u64 a) { return i64(type.extend(a)) < 0 ? -a : a; });
  if (op.is("min") || op.is("max"))
    return lanewise(op, [=, least = op.is("min"), relu = op.take("relu")](u64 a, u64 b) {
      u64 result = (type.rank(a) < type.rank(b)) == least ? a : b;
      return relu && i64(type.extend(result)) < 0 ? 0 : result;
    });
  if (op.is("shl"))
    return lanewise(op, [](u64 a, u64 b) { return u32(b) > 63 ? 0 : a << (b & 63); });
  if (op.is("shr")) return lanewise(op, [=](u64 a, u64 b) { return shift_right(type, a, u32(b)); });
  if (op.is("prmt"))
    return lanewise(op, [](u64 a, u64 b, u64 c) { return permute_bytes(a, b, c); });
  if (op.is("lop3"))
    return lanewise(op,
                    [](u64 a, u64 b, u64 c, u64 table) { return look_up_bits(a, b, c, table); });
  return decode_bit_field(op, type);
}
