// The state of the emulated GPU.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <random>
#include <sstream>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;
using Mask = u32;  // one bit for each lane
using Slots = std::vector<int>;

constexpr int LANES = 32;
constexpr Mask ALL_LANES = ~0u;
constexpr u64 POISON = 0x7fff7fff7fff7fff;  // NaN in every float format, and a huge integer
constexpr u32 SHARED_START = 1024;
constexpr int RANK_SHIFT = 24;  // `mapa` keeps one more than a block's rank above this bit
// Generic addresses in these windows reach shared and local memory; no host pointer lies there.
constexpr u64 SHARED_WINDOW = 0xfffe000000000000, LOCAL_WINDOW = 0xfffd000000000000;

// One register of a warp. Bits above the register's width are arbitrary: readers drop them.
struct alignas(64) Register : std::array<u64, LANES> {};

// Raised by an instruction. The scheduler adds the PTX line, block and thread.
struct Fault {
  int lane;
  std::string message;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

inline int first_lane(Mask lanes) { return __builtin_ctz(lanes); }

template <class Visit>
void for_lanes(Mask lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(first_lane(lanes));
}

inline Mask true_lanes(const Register& predicate) {
  u64 lanes = 0;
  for (u64 lane = 0; lane < LANES; ++lane) lanes |= (predicate[lane] & 1) << lane;
  return lanes;
}

struct Warp;
struct Block;

// Executes one instruction for the given lanes. False means "not yet": it is tried again later.
using Handler = std::function<bool(Warp&, Mask)>;

struct Instruction {
  enum Kind { PLAIN, MOVE, PRODUCT, BRANCH, EXIT };
  // A converging instruction names the slot of its member mask, or needs the whole warp.
  static constexpr int NO_MEMBERS = -1, WHOLE_WARP = -2;

  Handler run;
  Kind kind = PLAIN;
  int guard, negated, members = NO_MEMBERS;
  std::vector<Slots> operands;
  std::string location;
};

struct Program {
  u32 parameter_bytes, local_bytes, dynamic_shared_start;
  std::vector<u64> initial_values;
  std::vector<std::pair<int, std::string>> special_registers;
  std::vector<Instruction> instructions;
};

struct Storage {
  u64 start, bytes;
};

struct Launch {
  u32 grid[3], threads, shared_bytes, multiprocessors, cluster_size, seed, storage_count;
  const Storage* storages;  // one for each argument
  u8* parameters;
  double time_limit;
};

// Asynchronous work, numbered in order of issue and waited for in committed groups.
struct AsyncProgress {
  u64 issued = 0, completed = 0;
  std::deque<u64> group_ends;

  void commit() { group_ends.push_back(issued); }

  // How much must have completed before only the latest `pending` groups remain.
  u64 required(size_t pending) {
    while (group_ends.size() > pending + 1) group_ends.pop_front();
    return group_ends.size() > pending ? group_ends.front() : 0;
  }
};

// The cp.async operations of one thread.
struct CopyQueue : AsyncProgress {
  struct Copy {
    u8* target;
    const u8* source;
    u32 bytes, source_bytes;
  };
  std::deque<Copy> copies;

  void land(u64 count) {
    for (; completed < count; ++completed, copies.pop_front()) {
      const Copy& copy = copies.front();
      std::memset(copy.target, 0, copy.bytes);
      if (copy.source_bytes) std::memcpy(copy.target, copy.source, copy.source_bytes);
    }
  }
};

struct BulkCopy {
  u8* target;
  const u8* source;  // null for `st.async`, which carries its `value`
  u32 bytes;
  u64 value = 0;
};

struct Mbarrier {
  u32 expected, pending;
  u64 phase = 0;
  std::deque<std::pair<CopyQueue*, u64>> deferred;  // arrivals that follow a thread's copies
  i64 pending_bytes = 0;                            // the transaction count
  std::deque<BulkCopy> bulk_copies{};

  bool is_past(u64 parity) const { return (phase ^ parity) & 1; }
};

struct NamedBarrier {
  u32 arrived = 0, waiting = 0;  // one bit for each warp
  u32 threads = 0;               // zero stands for every warp that has not exited
  u32 votes = 0, voters = 0;
};

// What a wgmma read from shared memory when it was issued.
struct SharedTile {
  u64 descriptor;
  bool transposed;
  int first_row, rows;
  std::vector<u8> bytes;
};

// One wgmma of a warpgroup, from the first warp's issue until the first warp's wait.
struct Product {
  const Instruction* instruction;
  int warps_issued = 0;
  std::vector<SharedTile> tiles;  // B first
  std::vector<float> b;
};

struct Warpgroup {
  u64 completed = 0;
  std::deque<Product> products;
};

// Lanes of a warp that are at the same instruction.
struct Path {
  u32 pc;
  Mask lanes;
};

struct Warp {
  Block* block;
  int index;
  Mask alive;
  std::vector<Path> paths;  // sorted by pc
  std::vector<Register> registers;
  std::vector<u8> local;
  std::array<CopyQueue, LANES> copies;
  AsyncProgress products;
  std::vector<u64> written_by;  // for each register, the number of the wgmma that produces it
  enum { RUNNING, AT_BARRIER, RELEASED } barrier_state;
  u32 barrier_votes, barrier_voters;
  u32 cluster_arrivals, cluster_waits;
  bool timed_out;  // the next mbarrier wait returns instead of blocking
  bool impatient;  // the next test_wait neither blocks nor lands copies

  Register& operator[](int slot) { return registers[slot]; }

  void write(int slot, Mask lanes, const Register& values) {
    Register& target = registers[slot];
    if (lanes == ALL_LANES) target = values;
    else for_lanes(lanes, [&](int lane) { target[lane] = values[lane]; });
  }
};

struct Block {
  const Program* program;
  const Launch* launch;
  std::mt19937* random;
  u32 index[3], multiprocessor, rank;
  std::vector<Block>* cluster;  // of one block, unless the kernel asks for more
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  std::vector<u8> shared;  // indexed by address, so the reserved start is included
  std::array<NamedBarrier, 16> barriers;
  std::map<u32, Mbarrier> mbarriers;
  u32 live_warps = 0;  // one bit for each warp
  u32 stalls;          // rounds without progress since the last arrival at any barrier
  Storage last_storage{};
};

enum class Space { GLOBAL, SHARED, LOCAL, PARAM, CLUSTER, GENERIC };

// The host address of a checked access.
u8* locate(Warp& warp, int lane, Space space, u64 address, u32 bytes, u32 alignment);
void release_if_complete(Block& block, NamedBarrier& barrier);
void track_accumulators(Warp& warp, const Instruction& instruction, Mask lanes);
