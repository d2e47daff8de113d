// Float arithmetic, conversions and all comparisons. Approximate instructions are exact here.
#include <cfenv>

#include "decoder.hpp"
#include "formats.hpp"

namespace {

template <class Build>
Handler with_format(Type type, Build build) {
  if (type.kind == Type::F32) return build(Float32{});
  if (type.kind == Type::BF16) return build(BFloat16{});
  require(type.kind == Type::F16);
  return build(Float16{});
}

Handler with_rounding(Decoder& op, Type result, Handler handler) {
  int directed = result.kind == Type::F32 ? op.choose({"rz", "rm", "rp"}) : -1;
  op.take("rn");
  if (directed < 0) return handler;
  return [handler, mode = std::array{FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD}[directed]](Warp& warp,
                                                                                       Mask lanes) {
    std::fesetround(mode);
    handler(warp, lanes);
    std::fesetround(FE_TONEAREST);
    return true;
  };
}

// The modifiers .ftz, .sat and .relu, as bounds, so that applying them needs no branch.
struct Limits {
  float flush_below, low = -INFINITY, high = INFINITY, nan = NAN;

  Limits(Decoder& op, float smallest_normal) : flush_below(op.take("ftz") ? smallest_normal : 0) {
    if (op.take("relu")) low = 0;
    if (op.take("sat")) low = 0, high = 1, nan = 0;
  }

  float flush(float x) const { return std::fabs(x) < flush_below ? std::copysign(0.0f, x) : x; }
  float result(float x) const { return x != x ? nan : x <= low ? low : x > high ? high : flush(x); }
};

// Formats of 16 bits are always computed in pairs; an unpaired result ignores the upper half.
template <class Format, class... Codes, class Function>
Handler elementwise(Decoder& op, Function function) {
  return lanewise(op, [=, limits = Limits(op, Format::SMALLEST_NORMAL)](Codes... codes) {
    auto element = [&](int shift) {
      float value = function(limits.flush(Format::decode(u32(codes) >> shift))...);
      return Format::encode(limits.result(value)) << shift;
    };
    return Format::BITS == 32 ? element(0) : element(0) | element(16);
  });
}

float extremum(float a, float b, bool least, bool keep_nan) {
  auto order = [](float x) {  // puts -0 below +0
    int32_t bits = bit_cast<int32_t>(x);
    return bits ^ (bits >> 31 & 0x7fffffff);
  };
  bool first = b != b ? !keep_nan : a != a ? keep_nan : (order(a) < order(b)) == least;
  return first ? a : b;
}

using Unary = float (*)(float);
const std::map<std::string, Unary> FUNCTIONS = {
    {"ex2", [](float x) { return std::exp2(x); }},
    {"lg2", [](float x) { return std::log2(x); }},
    {"rcp", [](float x) { return 1 / x; }},
    {"sqrt", [](float x) { return std::sqrt(x); }},
    {"rsqrt", [](float x) { return 1 / std::sqrt(x); }},
    {"tanh", [](float x) { return std::tanh(x); }},
    {"abs", [](float x) { return std::fabs(x); }},
    {"neg", [](float x) { return -x; }},
};

template <class Format>
Handler decode_arithmetic(Decoder& op) {
  auto binary = [&](auto function) { return elementwise<Format, u64, u64>(op, function); };
  op.ignore({"approx", "full"});
  if (op.is("add")) return binary(std::plus<float>());
  if (op.is("sub")) return binary(std::minus<float>());
  if (op.is("mul")) return binary(std::multiplies<float>());
  if (op.is("min") || op.is("max"))
    return binary([least = op.is("min"), keep_nan = op.take("NaN")](float a, float b) {
      return extremum(a, b, least, keep_nan);
    });
  if (op.is("fma") || op.is("mad"))
    return elementwise<Format, u64, u64, u64>(op, [](float a, float b, float c) {
      return Format::BITS == 32 ? std::fma(a, b, c) : round_to_odd(double(a) * b + c);
    });
  if constexpr (Format::BITS == 32) {
    if (op.is("div")) return binary(std::divides<float>());
    if (op.is("copysign")) return binary([](float a, float b) { return std::copysign(b, a); });
  }
  return elementwise<Format, u64>(op, FUNCTIONS.at(op.name));
}

Unary take_integer_rounding(Decoder& op) {
  switch (op.choose({"rni", "rzi", "rmi", "rpi"})) {
    case 0: return [](float x) { return std::nearbyint(x); };
    case 1: return [](float x) { return std::trunc(x); };
    case 2: return [](float x) { return std::floor(x); };
    case 3: return [](float x) { return std::ceil(x); };
    default: return nullptr;
  }
}

template <class To>
Handler pack_pair(Decoder& op) {
  return lanewise(op, [limits = Limits(op, Float32::SMALLEST_NORMAL)](u64 high, u64 low) {
    auto narrow = [&](u64 code) { return To::encode(limits.result(Float32::decode(code))); };
    return narrow(high) << To::BITS | narrow(low);
  });
}

template <class From>
Handler convert_from(Decoder& op, Type to) {
  Limits limits(op, Float32::SMALLEST_NORMAL);
  Unary round = take_integer_rounding(op);
  if (to.is_integer()) {
    require(round);
    long double high = to.truncate(~0ull) >> (to.kind == Type::SIGNED);
    long double low = to.kind == Type::SIGNED ? -high - 1 : 0;
    return lanewise(op, [=](u64 a) -> u64 {
      long double value = round(limits.flush(From::decode(a)));
      if (value != value) return to.bits == 64 ? 1ull << 63 : 0;
      return __int128(std::clamp(value, low, high));
    });
  }
  return with_format(to, [&](auto format) {
    return lanewise(op, [=](u64 a) {
      float value = limits.flush(From::decode(a));
      return format.encode(limits.result(round ? round(value) : value));
    });
  });
}

Handler decode_conversion(Decoder& op) {
  Type to = op.take_type(), from = op.take_type();
  if (from.is_integer())
    return with_rounding(
        op, to, with_format(to, [&](auto format) {
          return lanewise(op, [=](u64 a) {
            a = from.extend(a);
            long double exact = from.kind == Type::SIGNED ? (long double)i64(a) : (long double)a;
            return format.encode(format.BITS == 32 ? float(exact) : round_to_odd(exact));
          });
        }));
  op.take("rn");
  if (from.kind == Type::E4M3 && to.kind == Type::F16)
    return lanewise(op, [](u64 a) {
      auto widen = [](u64 code) { return Float16::encode(FloatE4M3::decode(code)); };
      return widen(a >> 8) << 16 | widen(a);
    });
  if (!to.paired)
    return with_format(from, [&](auto format) { return convert_from<decltype(format)>(op, to); });
  require(from.kind == Type::F32);
  if (to.kind == Type::E4M3 && op.take("satfinite")) return pack_pair<FloatE4M3>(op);
  if (to.kind == Type::BF16) return pack_pair<BFloat16>(op);
  require(to.kind == Type::F16);
  return pack_pair<Float16>(op);
}

// A comparison is the set of outcomes that it accepts.
constexpr u64 LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8;

u64 take_comparison(Decoder& op) {
  int outcomes = 1 + op.choose({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ",
                                "leu", "gtu", "neu", "geu"});
  if (outcomes) return outcomes;
  return std::array{LESS, LESS | EQUAL, GREATER, GREATER | EQUAL}.at(
      op.choose({"lo", "ls", "hi", "hs"}));
}

template <class Value>
u64 outcome(Value a, Value b) {
  return a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED;
}

Handler decode_comparison(Decoder& op) {
  u64 accepted = take_comparison(op), truth = 1;
  if (op.is("set")) {
    Type result = op.take_type();
    require(result.bits == 32);
    truth = result.is_integer() ? ~0ull : Float32::encode(1);
  }
  Type type = op.take_type();
  require(!type.paired);
  auto build = [&](auto compare) {
    int logic = op.choose({"and", "or", "xor"});
    if (logic < 0)
      return lanewise(op, [=](u64 a, u64 b) { return compare(a, b) & accepted ? truth : 0; });
    return lanewise(op, [=](u64 a, u64 b, u64 c) {
      int votes = ((compare(a, b) & accepted) != 0) + (c & 1);
      return (logic == 0 ? votes == 2 : logic == 1 ? votes > 0 : votes == 1) ? truth : 0;
    });
  };
  if (type.is_integer())
    return build([=](u64 a, u64 b) { return outcome(type.rank(a), type.rank(b)); });
  return with_format(type, [&](auto format) {
    return build([=, limits = Limits(op, format.SMALLEST_NORMAL)](u64 a, u64 b) {
      return outcome(limits.flush(format.decode(a)), limits.flush(format.decode(b)));
    });
  });
}

}  // namespace

Handler decode_float(Decoder& op) {
  if (op.is("setp") || op.is("set")) return decode_comparison(op);
  if (!op.has_float_type() || op.is("mov") || op.is("selp")) return {};
  if (op.is("cvt")) return decode_conversion(op);
  Type type = op.take_type();
  auto build = [&](auto format) { return decode_arithmetic<decltype(format)>(op); };
  return with_rounding(op, type, with_format(type, build));
}
