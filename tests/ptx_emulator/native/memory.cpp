// Checked loads, stores, atomics, asynchronous copies and matrix loads and stores.
#include "decoder.hpp"
#include "formats.hpp"

namespace {

bool holds(Storage storage, u64 address, u32 bytes) {
  return storage.bytes >= bytes && address - storage.start <= storage.bytes - bytes;
}

[[noreturn, gnu::noinline]] void reject(int lane, const char* space, u64 address, u32 bytes,
                                        const std::string& reason) {
  throw Fault{lane,
              text(space, " access of ", bytes, " bytes at 0x", std::hex, address, " ", reason)};
}

[[gnu::noinline]] Storage find_storage(const Launch& launch, int lane, u64 address, u32 bytes) {
  std::string nearest;
  u64 least_distance = ~0ull;
  for (u32 i = 0; i < launch.storage_count; ++i)
    if (holds(launch.storages[i], address, bytes)) return launch.storages[i];
  for (u32 i = 0; i < launch.storage_count; ++i) {
    Storage storage = launch.storages[i];
    i64 offset = address - storage.start;
    u64 distance = std::min(std::abs(offset), std::abs(offset - i64(storage.bytes)));
    if (!storage.bytes || distance >= least_distance) continue;
    least_distance = distance;
    nearest =
        text(": nearest is offset ", offset, " in the ", storage.bytes, " bytes of argument ", i);
  }
  reject(lane, "global", address, bytes, "is out of bounds" + nearest);
}

[[noreturn, gnu::noinline]] void reject_range(int lane, const char* space, u64 address, u32 bytes,
                                              Storage valid) {
  reject(
      lane, space, address, bytes,
      text("is out of bounds: offset ", i64(address - valid.start), " in ", valid.bytes, " bytes"));
}

u64 read_value(const u8* source, u32 bytes) {
  u64 value = 0;
  if (bytes == 4) std::memcpy(&value, source, 4);  // a fixed size avoids a call
  else std::memcpy(&value, source, bytes);
  return value;
}

void write_value(u8* target, u64 value, u32 bytes) {
  if (bytes == 4) std::memcpy(target, &value, 4);
  else std::memcpy(target, &value, bytes);
}

void ignore_cache_hints(Decoder& op) {
  op.ignore({"nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::evict_normal", "L1::evict_first",
             "L1::evict_last", "L1::evict_unchanged", "L1::no_allocate", "L2::cache_hint",
             "L2::64B", "L2::128B", "L2::256B"});
}

Handler decode_load_store(Decoder& op) {
  bool load = !op.is("st");
  Address address(op, load ? 1 : 0, op.take_space());
  Slots values = op.group(load ? 0 : 1);
  require(values.size() == 1u << (1 + op.choose({"v2", "v4"})));
  Type type = op.take_type();
  u32 size = type.bytes(), total = size * values.size();
  if (load)
    return each_lane([=](Warp& warp, int lane) {
      const u8* source = address.at(warp, lane, total);
      for (int slot : values)
        warp[slot][lane] = type.extend(read_value(source, size)), source += size;
    });
  return each_lane([=](Warp& warp, int lane) {
    u8* target = address.at(warp, lane, total);
    for (int slot : values) write_value(target, warp[slot][lane], size), target += size;
  });
}

Handler decode_atomic(Decoder& op) {
  enum Operation { ADD, MIN, MAX, AND, OR, XOR, INC, DEC, EXCH, CAS };
  int operation = op.choose({"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"});
  int first = op.is("atom");  // only atom has a result
  Address address(op, first, op.take_space());
  Slots results = first ? op.group(0) : Slots{}, values = op.group(first + 1);
  int replacement = operation == CAS ? op.slot(first + 2) : -1;
  require(values.size() == 1u << (1 + op.choose({"v2", "v4"})));
  Type type = op.take_type();
  require(operation >= 0 && (type.is_integer() || (type.kind == Type::F32 && operation == ADD)));
  auto combine = [=](u64 old, u64 value) -> u64 {
    if (!type.is_integer()) return Float32::encode(Float32::decode(old) + Float32::decode(value));
    switch (operation) {
      case ADD: return old + value;
      case MIN: return type.rank(old) < type.rank(value) ? old : value;
      case MAX: return type.rank(old) > type.rank(value) ? old : value;
      case AND: return old & value;
      case OR: return old | value;
      case XOR: return old ^ value;
      case INC: return old >= value ? 0 : old + 1;
      case DEC: return old == 0 || old > value ? value : old - 1;
      default: return value;
    }
  };
  return each_lane([=, size = type.bytes()](Warp& warp, int lane) {
    u8* target = address.at(warp, lane, size * values.size());
    for (size_t i = 0; i < values.size(); ++i, target += size) {
      u64 old = read_value(target, size), value = type.truncate(warp[values[i]][lane]);
      if (operation != CAS) write_value(target, combine(old, value), size);
      else if (old == value) write_value(target, warp[replacement][lane], size);
      if (first) warp[results[i]][lane] = old;
    }
  });
}

Handler decode_address_conversion(Decoder& op) {
  bool to_space = op.take("to");
  Space space = op.take_space();
  require(op.take("u64") && space != Space::PARAM);
  if (space == Space::GLOBAL) return lanewise(op, [](u64 a) { return a; });
  u64 window = space == Space::SHARED ? SHARED_WINDOW : LOCAL_WINDOW;
  return lanewise(op, [=](u64 a) { return to_space ? a - window : window + u32(a); });
}

// The target holds poison from the issue until a wait lands the copy. That exposes both a read
// that comes too early and a copy into a buffer that is still in use.
Handler decode_async_copy(Decoder& op) {
  if (op.take("commit_group"))
    return each_lane([](Warp& warp, int lane) { warp.copies[lane].commit(); });
  if (op.take("wait_all"))
    return each_lane(
        [](Warp& warp, int lane) { warp.copies[lane].land(warp.copies[lane].issued); });
  if (op.take("wait_group"))
    return each_lane([pending = op.constant(0)](Warp& warp, int lane) {
      warp.copies[lane].land(warp.copies[lane].required(pending));
    });
  bool has_source_size = op.count() - op.take("L2::cache_hint") > 3;
  ignore_cache_hints(op);
  Address source(op, 1, op.take_space()), target(op, 0, op.take_space());
  u32 bytes = op.constant(2);
  require(source.space == Space::GLOBAL && (bytes == 4 || bytes == 8 || bytes == 16));
  return each_lane([=, size = op.slot(has_source_size ? 3 : 2)](Warp& warp, int lane) {
    u32 source_bytes = warp[size][lane];
    if (source_bytes > bytes)
      throw Fault{lane, text("source size ", source_bytes, " is too large")};
    CopyQueue::Copy copy{target.at(warp, lane, bytes), nullptr, bytes, source_bytes};
    if (source_bytes) copy.source = source.at(warp, lane, source_bytes, bytes);
    for (u32 i = 0; i < bytes; i += 4) write_value(copy.target + i, POISON, 4);
    warp.copies[lane].copies.push_back(copy);
    ++warp.copies[lane].issued;
  });
}

// Lane 8m + r points at row r of matrix m. Lane l holds two elements of row l / 4 of each matrix.
Handler decode_matrix_move(Decoder& op) {
  bool load = op.is("ldmatrix"), transposed = op.take("trans");
  Address address(op, load ? 1 : 0, op.take_space());
  Slots fragments = op.group(load ? 0 : 1);
  require(fragments.size() == 1u << std::max(0, op.choose({"x1", "x2", "x4"})));
  op.ignore({"sync", "aligned", "m8n8", "b16"});
  op.instruction.members = Instruction::WHOLE_WARP;
  return [=](Warp& warp, Mask) {
    u8* rows[LANES];
    for (size_t lane = 0; lane < 8 * fragments.size(); ++lane)
      rows[lane] = address.at(warp, lane, 16);
    for (size_t matrix = 0; matrix < fragments.size(); ++matrix)
      for (int lane = 0; lane < LANES; ++lane)
        for (int half = 0; half < 2; ++half) {
          int row = lane / 4, column = lane % 4 * 2 + half;
          if (transposed) std::swap(row, column);
          u8* stored = rows[8 * matrix + row] + 2 * column;
          u8* held = reinterpret_cast<u8*>(&warp[fragments[matrix]][lane]) + 2 * half;
          std::memcpy(load ? held : stored, load ? stored : held, 2);
        }
    return true;
  };
}

// The block that a cluster address names. Leaves the address within that block.
Block& peer(Warp& warp, int lane, u64& address) {
  u32 tag = u32(address) >> RANK_SHIFT;
  address &= (1u << RANK_SHIFT) - 1;
  if (!tag) return *warp.block;
  std::vector<Block>& cluster = *warp.block->cluster;
  if (tag > cluster.size()) throw Fault{lane, text("the cluster has no block ", tag - 1)};
  if (!warp.cluster_waits) throw Fault{lane, text("block ", tag - 1, " may not have started")};
  if (!cluster[tag - 1].live_warps) throw Fault{lane, text("block ", tag - 1, " has exited")};
  return cluster[tag - 1];
}

}  // namespace

u8* locate(Warp& warp, int lane, Space space, u64 address, u32 bytes, u32 alignment) {
  static constexpr const char* NAMES[] = {"global", "shared", "local", "parameter"};
  Block &block = *warp.block, *owner = &block;
  if (space == Space::GENERIC) {
    u64 window = address >> 32 << 32;
    space = window == SHARED_WINDOW  ? Space::SHARED
            : window == LOCAL_WINDOW ? Space::LOCAL
                                     : Space::GLOBAL;
  }
  if (space == Space::CLUSTER) space = Space::SHARED, owner = &peer(warp, lane, address);
  const char* name = NAMES[int(space)];
  if (space != Space::GLOBAL) address = u32(address);
  if (address & (alignment - 1)) reject(lane, name, address, bytes, "is misaligned");
  auto within = [&](u8* base, Storage valid) {
    if (!holds(valid, address, bytes)) reject_range(lane, name, address, bytes, valid);
    return base + address;
  };
  u32 local_bytes = block.program->local_bytes;
  switch (space) {
    case Space::SHARED:
      return within(owner->shared.data(), {SHARED_START, block.shared.size() - SHARED_START});
    case Space::LOCAL: return within(warp.local.data() + lane * local_bytes, {0, local_bytes});
    case Space::PARAM: return within(block.launch->parameters, {0, block.program->parameter_bytes});
    default:
      if (!holds(block.last_storage, address, bytes))
        block.last_storage = find_storage(*block.launch, lane, address, bytes);
      return reinterpret_cast<u8*>(address);
  }
}

Handler decode_memory(Decoder& op) {
  if (op.is("mapa") && op.take("shared::cluster") && op.take("u32"))
    return lanewise(op, [](u64 a, u64 rank) { return u32(a) + ((rank + 1) << RANK_SHIFT); });
  if (op.is("cvta")) return decode_address_conversion(op);
  if (op.is("ldmatrix") || op.is("stmatrix")) return decode_matrix_move(op);
  if (op.is("cp") && op.take("async")) {
    if (op.take("bulk")) op.name = "cp.async.bulk";
    else if (op.take("mbarrier")) op.name = "cp.async.mbarrier";
    else return decode_async_copy(op);
  }
  if (op.is("st") && op.take("async")) op.name = "st.async";
  bool atomic = op.is("atom") || op.is("red");
  if (!atomic && !op.is("ld") && !op.is("ldu") && !op.is("st")) return {};
  op.ignore_ordering();
  ignore_cache_hints(op);
  return atomic ? decode_atomic(op) : decode_load_store(op);
}
