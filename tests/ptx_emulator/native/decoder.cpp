// Reads the listing that parser.py writes.
#include "decoder.hpp"

#include <memory>
#include <set>

namespace {

const std::map<std::string, Type> TYPES = {
    {"pred", {Type::UNSIGNED, 1}},      {"b8", {Type::UNSIGNED, 8}},
    {"b16", {Type::UNSIGNED, 16}},      {"b32", {Type::UNSIGNED, 32}},
    {"b64", {Type::UNSIGNED, 64}},      {"u8", {Type::UNSIGNED, 8}},
    {"u16", {Type::UNSIGNED, 16}},      {"u32", {Type::UNSIGNED, 32}},
    {"u64", {Type::UNSIGNED, 64}},      {"s8", {Type::SIGNED, 8}},
    {"s16", {Type::SIGNED, 16}},        {"s32", {Type::SIGNED, 32}},
    {"s64", {Type::SIGNED, 64}},        {"f32", {Type::F32, 32}},
    {"f64", {Type::F64, 64}},           {"f16", {Type::F16, 16}},
    {"f16x2", {Type::F16, 16, true}},   {"bf16", {Type::BF16, 16}},
    {"bf16x2", {Type::BF16, 16, true}}, {"e4m3", {Type::E4M3, 8}},
    {"e4m3x2", {Type::E4M3, 8, true}},
};

// These order memory, tune speed or concern other launches. Here memory is always in order.
const std::set<std::string> NO_EFFECT = {"fence",    "membar",    "setmaxnreg",     "nanosleep",
                                         "prefetch", "prefetchu", "griddepcontrol", "createpolicy"};

Handler decode_control(Decoder& op) {
  Handler nothing = [](Warp&, Mask) { return true; };
  if (op.is("bra") || (op.is("brx") && op.take("idx"))) {
    op.instruction.kind = Instruction::BRANCH;
  } else if (op.is("ret") || op.is("exit")) {
    op.instruction.kind = Instruction::EXIT;
  } else if (op.is("trap")) {
    return each_lane([](Warp&, int lane) { throw Fault{lane, "the kernel trapped"}; });
  } else if (NO_EFFECT.count(op.name) || (op.is("cp") && op.take("prefetch"))) {
    op.modifiers.clear();
  } else {
    return {};
  }
  op.take("uni");
  return nothing;
}

bool decode(const Program& program, Instruction& instruction, const std::string& opcode) try {
  Decoder op{program, instruction, {}, {}};
  std::istringstream parts(opcode);
  std::getline(parts, op.name, '.');
  for (std::string part; std::getline(parts, part, '.');) op.modifiers.push_back(part);
  for (auto family : {decode_control, decode_memory, decode_synchronisation, decode_wgmma,
                      decode_float, decode_integer})
    if ((instruction.run = family(op))) return op.modifiers.empty();
  return false;
} catch (const Unsupported&) {
  return false;
} catch (const std::out_of_range&) {  // too few operands
  return false;
}

// Returns a line for each unsupported opcode.
std::string read_program(std::istream& listing, Program& program) {
  size_t slots, instructions, count;
  listing >> program.parameter_bytes >> program.local_bytes >> program.dynamic_shared_start;
  listing >> slots >> instructions;
  program.initial_values.assign(slots, POISON);
  for (size_t slot = 0; slot < slots; ++slot) {
    std::string kind;
    listing >> kind;
    if (kind == "constant") listing >> program.initial_values[slot];
    else if (kind != "register") program.special_registers.emplace_back(slot, kind);
  }
  std::string errors, line, opcode, source;
  std::set<std::string> reported;
  program.instructions.resize(instructions);
  for (Instruction& instruction : program.instructions) {
    listing >> line >> instruction.guard >> instruction.negated >> opcode >> count;
    instruction.operands.resize(count);
    for (Slots& group : instruction.operands) {
      listing >> count;
      group.resize(count);
      for (int& slot : group) listing >> slot;
    }
    std::getline(listing >> std::ws, source);
    instruction.location = text("PTX line ", line, " `", source, "`");
    if (!decode(program, instruction, opcode) && reported.insert(opcode).second)
      errors += text("unsupported instruction at ", instruction.location, "\n");
  }
  return errors;
}

}  // namespace

bool Decoder::take(const char* modifier) {
  auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
  if (found == modifiers.end()) return false;
  modifiers.erase(found);
  return true;
}

int Decoder::choose(std::initializer_list<const char*> options) {
  for (auto& option : options)
    if (take(option)) return &option - options.begin();
  return -1;
}

void Decoder::ignore(std::initializer_list<const char*> options) {
  for (auto option : options) take(option);
}

void Decoder::ignore_ordering() {
  ignore({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "cta", "gpu", "sys"});
}

Type Decoder::take_type() {
  for (const std::string& modifier : modifiers)
    if (auto found = TYPES.find(modifier); found != TYPES.end()) {
      take(found->first.c_str());
      return found->second;
    }
  throw Unsupported{};
}

Space Decoder::take_space() {
  if (take("global")) return Space::GLOBAL;
  if (take("shared") || take("shared::cta")) return Space::SHARED;
  if (take("shared::cluster")) return Space::CLUSTER;
  if (take("param") || take("param::entry")) return Space::PARAM;
  return take("local") ? Space::LOCAL : Space::GENERIC;
}

bool Decoder::has_float_type() const {
  return std::any_of(modifiers.begin(), modifiers.end(), [](const std::string& modifier) {
    return TYPES.count(modifier) && !TYPES.at(modifier).is_integer();
  });
}

// A loaded program lives as long as the process.
extern "C" [[gnu::visibility("default")]] const char* ptx_load(const char* listing,
                                                               Program** result) {
  thread_local std::string errors;
  auto program = std::make_unique<Program>();
  std::istringstream stream(listing);
  errors = read_program(stream, *program);
  if (!errors.empty()) return errors.c_str();
  *result = program.release();
  return nullptr;
}
