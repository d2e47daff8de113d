// Helpers that turn an opcode and its operands into a handler, once, when a kernel is loaded.
#pragma once

#include <type_traits>

#include "machine.hpp"

struct Unsupported {};

struct Type {
  enum Kind { UNSIGNED, SIGNED, F32, F16, BF16, E4M3, F64 } kind;
  u64 bits;  // of one element
  bool paired = false;

  bool is_integer() const { return kind == UNSIGNED || kind == SIGNED; }
  u32 bytes() const { return bits / 8 * (paired ? 2 : 1); }
  u64 truncate(u64 value) const { return value & (~0ull >> (64 - bits)); }

  u64 extend(u64 value) const {
    u64 sign = u64(kind == SIGNED) << (bits - 1);
    return (truncate(value) ^ sign) - sign;
  }

  // Comparing these as unsigned numbers compares the integers.
  u64 rank(u64 value) const { return truncate(value) ^ (u64(kind == SIGNED) << (bits - 1)); }
};

// Decoders take the modifiers they implement. One left over makes the instruction unsupported.
struct Decoder {
  const Program& program;
  Instruction& instruction;
  std::string name;
  std::vector<std::string> modifiers;

  bool is(const char* opcode) const { return name == opcode; }
  bool take(const char* modifier);
  int choose(std::initializer_list<const char*> options);  // the position of the one taken, or -1
  void ignore(std::initializer_list<const char*> options);
  void ignore_ordering();
  Type take_type();
  Space take_space();
  bool has_float_type() const;

  int count() const { return instruction.operands.size(); }
  const Slots& group(int operand) const { return instruction.operands.at(operand); }
  int slot(int operand, int element = 0) const { return group(operand).at(element); }
  u64 constant(int operand, int element = 0) const {
    return program.initial_values[slot(operand, element)];
  }
};

inline void require(bool supported) {
  if (!supported) throw Unsupported{};
}

// The operand `[base+offset]`.
struct Address {
  Space space;
  int base;
  u64 offset;

  Address(const Decoder& op, int operand, Space space)
      : space(space), base(op.slot(operand)), offset(op.constant(operand, 1)) {}

  u8* at(Warp& warp, int lane, u32 bytes) const { return at(warp, lane, bytes, bytes); }
  u8* at(Warp& warp, int lane, u32 bytes, u32 alignment) const {
    return locate(warp, lane, space, warp[base][lane] + offset, bytes, alignment);
  }
};

template <class Function, class... Values>
constexpr int arity() {
  if constexpr (std::is_invocable_v<Function, Values...>) return sizeof...(Values);
  else return arity<Function, Values..., u64>();
}

template <class Function, size_t... I>
Handler lanewise(const Decoder& op, Function function, std::index_sequence<I...>) {
  require(op.count() == sizeof...(I) + 1);
  require(op.group(0).size() == 1 && ((op.group(I + 1).size() == 1) && ...));
  return [function, target = op.slot(0), sources = std::array{op.slot(I + 1)...}](
             Warp& warp, Mask lanes) __attribute__((flatten)) {
    const Function compute = function;
    const Register* inputs[] = {&warp[sources[I]]...};
    Register result;
    for (int lane = 0; lane < LANES; ++lane) result[lane] = compute((*inputs[I])[lane]...);
    warp.write(target, lanes, result);
    return true;
  };
}

// `d = function(a, b, ...)`. It is evaluated for inactive lanes too, so that it vectorises.
template <class Function>
Handler lanewise(const Decoder& op, Function function) {
  return lanewise(op, function, std::make_index_sequence<arity<Function>()>());
}

// Calls `action(warp, lane)` for the active lanes, in order.
template <class Action>
Handler each_lane(Action action) {
  return [action](Warp& warp, Mask lanes) {
    for_lanes(lanes, [&](int lane) { action(warp, lane); });
    return true;
  };
}

// Each returns an empty handler for an opcode that is not its own.
Handler decode_integer(Decoder& op);
Handler decode_float(Decoder& op);
Handler decode_memory(Decoder& op);
Handler decode_synchronisation(Decoder& op);
Handler decode_wgmma(Decoder& op);
