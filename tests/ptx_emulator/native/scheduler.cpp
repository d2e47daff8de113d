// Runs a grid: blocks and warps in a seeded random order, for random lengths of time.
#include <ctime>
#include <numeric>
#include <random>
#include <stdexcept>

#include "machine.hpp"

namespace {

// A stalled block's mbarrier waits time out this often before it counts as deadlocked.
constexpr u32 MAX_STALLS = 64;

u64 special_register(const std::string& name, const Warp& warp, u32 lane) {
  const Block& block = *warp.block;
  const Launch& launch = *block.launch;
  if (size_t dot = name.find('.'); dot != name.npos) {
    std::string vector = name.substr(0, dot);
    int axis = (name.back() - 'x') % 3;
    if (vector == "%tid") return axis ? 0 : warp.index * LANES + lane;
    if (vector == "%ntid") return axis ? 1 : launch.threads;
    if (vector == "%ctaid") return block.index[axis];
    if (vector == "%nctaid") return launch.grid[axis];
  }
  u32 own = 1u << lane;
  if (name == "%laneid") return lane;
  if (name == "%warpid") return warp.index;
  if (name == "%cluster_ctarank") return block.rank;
  if (name == "%smid") return block.multiprocessor;
  if (name == "%nsmid") return launch.multiprocessors;
  if (name == "%dynamic_smem_size") return launch.shared_bytes;
  if (name == "%lanemask_eq") return own;
  if (name == "%lanemask_lt") return own - 1;
  if (name == "%lanemask_le") return own | (own - 1);
  if (name == "%lanemask_gt") return ~(own | (own - 1));
  if (name == "%lanemask_ge") return ~(own - 1);
  throw std::runtime_error("undeclared or unsupported register " + name);
}

void fill_with_poison(std::vector<u8>& memory, size_t bytes) {
  memory.resize(bytes);
  u8* data = memory.data();
  for (size_t i = 0; i < bytes; ++i) data[i] = i % 2 ? u8(POISON >> 8) : u8(POISON);
}

void start_warp(Warp& warp) {
  const Program& program = *warp.block->program;
  u32 threads = warp.block->launch->threads - warp.index * LANES;
  warp.alive = threads >= LANES ? ALL_LANES : (1u << threads) - 1;
  warp.paths = {{0, warp.alive}};
  warp.registers.resize(program.initial_values.size());
  for (size_t slot = 0; slot < warp.registers.size(); ++slot)
    warp[slot].fill(program.initial_values[slot]);
  for (auto& [slot, name] : program.special_registers)
    for (int lane = 0; lane < LANES; ++lane) warp[slot][lane] = special_register(name, warp, lane);
  fill_with_poison(warp.local, LANES * program.local_bytes);
  for (CopyQueue& queue : warp.copies)
    if (queue.issued || !queue.group_ends.empty()) queue = {};
  warp.products = {};
  warp.written_by.assign(warp.registers.size(), 0);
  warp.barrier_state = Warp::RUNNING;
  warp.cluster_arrivals = warp.cluster_waits = 0;
  warp.timed_out = false;
  warp.impatient = (*warp.block->random)() % 2;
}

void start_block(Block& block, u64 number) {
  const Launch& launch = *block.launch;
  for (int axis = 0; axis < 3; number /= launch.grid[axis++])
    block.index[axis] = number % launch.grid[axis];
  fill_with_poison(block.shared, block.program->dynamic_shared_start + launch.shared_bytes);
  block.warps.resize((launch.threads + LANES - 1) / LANES);
  block.warpgroups.assign((block.warps.size() + 3) / 4, {});
  block.barriers = {};
  block.mbarriers.clear();
  block.stalls = 0;
  for (size_t index = 0; index < block.warps.size(); ++index) {
    block.warps[index].block = &block;
    block.warps[index].index = index;
    block.live_warps |= 1u << index;
    start_warp(block.warps[index]);
  }
}

std::string block_name(const Block& block) {
  return text("block (", block.index[0], ", ", block.index[1], ", ", block.index[2], ")");
}

std::string describe_warps(const Block& block) {
  std::string report;
  for (const Warp& warp : block.warps) {
    if (!warp.alive) report += text("\n  warp ", warp.index, " has exited");
    for (Path path : warp.paths)
      report += text("\n  warp ", warp.index,
                     path.lanes == ALL_LANES ? "" : text(" lanes 0x", std::hex, path.lanes),
                     " is at ", block.program->instructions[path.pc].location);
  }
  for (size_t id = 0; id < block.barriers.size(); ++id)
    if (u32 warps = block.barriers[id].arrived)
      report += text("\n  barrier ", id, " has ", LANES * __builtin_popcount(warps), " arrivals");
  for (auto& [address, barrier] : block.mbarriers)
    report += text("\n  mbarrier at offset ", address - SHARED_START, " is in phase ",
                   barrier.phase, " and awaits ", i64(barrier.pending - barrier.deferred.size()),
                   " of ", barrier.expected, " arrivals and ", barrier.pending_bytes, " bytes, with ",
                   barrier.bulk_copies.size(), " bulk copies in flight");
  return report;
}

// Lanes that come to the same instruction reconverge here.
void add_path(Warp& warp, Path path) {
  if (!path.lanes) return;
  auto place = std::find_if(warp.paths.begin(), warp.paths.end(),
                            [&](Path other) { return other.pc >= path.pc; });
  if (place != warp.paths.end() && place->pc == path.pc) place->lanes |= path.lanes;
  else warp.paths.insert(place, path);
}

void branch(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Slots& targets = instruction.operands.back();
  if (instruction.operands.size() == 1) return add_path(warp, {u32(warp[targets[0]][0]), lanes});
  for_lanes(lanes, [&](int lane) {
    u32 choice = warp[instruction.operands[0][0]][lane];
    if (choice >= targets.size()) throw Fault{lane, text("there is no branch target ", choice)};
    add_path(warp, {u32(warp[targets[choice]][0]), 1u << lane});
  });
}

void exit_lanes(Warp& warp, Mask lanes) {
  if ((warp.alive &= ~lanes)) return;
  Block& block = *warp.block;
  block.live_warps &= ~(1u << warp.index);
  for (NamedBarrier& barrier : block.barriers) release_if_complete(block, barrier);
}

bool has_converged(Warp& warp, const Instruction& instruction, Mask lanes) {
  if (instruction.members == Instruction::NO_MEMBERS) return true;
  if (instruction.members == Instruction::WHOLE_WARP) return lanes == warp.alive;
  Mask needed = 0;
  for_lanes(lanes, [&](int lane) {
    Mask members = warp[instruction.members][lane];
    if (!(members >> lane & 1)) throw Fault{lane, "the lane is not in its own member mask"};
    needed |= members;
  });
  return !(needed & warp.alive & ~lanes);
}

// Runs a path until it blocks, branches or reaches `stop`; each instruction costs one of `budget`.
void run_path(Warp& warp, Path path, u32 stop, int& budget) {
  const Instruction* instructions = warp.block->program->instructions.data();
  try {
    for (; budget > 0 && path.pc != stop; ++path.pc, --budget) {
      const Instruction& instruction = instructions[path.pc];
      Mask lanes = path.lanes;
      if (instruction.guard >= 0)
        lanes &= true_lanes(warp[instruction.guard]) ^ -Mask(instruction.negated);
      if (!lanes) continue;
      if (instruction.kind == Instruction::BRANCH || instruction.kind == Instruction::EXIT) {
        if (instruction.kind == Instruction::BRANCH) branch(warp, instruction, lanes);
        else exit_lanes(warp, lanes);
        path = {path.pc + 1, path.lanes & ~lanes};
        --budget;
        break;
      }
      if (!has_converged(warp, instruction, lanes)) break;
      if (warp.products.issued > warp.products.completed)
        track_accumulators(warp, instruction, lanes);
      if (!instruction.run(warp, lanes)) break;
    }
  } catch (const Fault& fault) {
    throw std::runtime_error(text(fault.message, "\nat ", instructions[path.pc].location, ", ",
                                  block_name(*warp.block), ", thread ",
                                  warp.index * LANES + fault.lane));
  }
  add_path(warp, path);
}

// Always runs the earliest path that is not blocked, so that lanes left behind catch up.
bool run_warp(Warp& warp, int budget) {
  const int initial = budget;
  for (size_t i = 0; budget > 0 && i < warp.paths.size();) {
    Path path = warp.paths[i];
    warp.paths.erase(warp.paths.begin() + i);
    int before = budget;
    run_path(warp, path, i < warp.paths.size() ? warp.paths[i].pc : ~0u, budget);
    i = budget < before ? 0 : i + 1;
  }
  return budget < initial;
}

template <class Value>
void shuffle(std::vector<Value>& values, std::mt19937& random) {
  // std::shuffle differs between standard libraries, and a seed should mean one schedule.
  for (size_t i = values.size(); i > 1; --i) std::swap(values[i - 1], values[random() % i]);
}

// Gives every warp of a cluster one turn, of 4 to 32,768 instructions. Returns a live block.
const Block* run_round(std::vector<Block>& cluster, std::mt19937& random) {
  std::vector<Warp*> order;
  for (Block& block : cluster)
    for_lanes(block.live_warps, [&](int index) { order.push_back(&block.warps[index]); });
  shuffle(order, random);
  bool progress = false;
  for (Warp* warp : order) {
    bool was_running = warp->barrier_state == Warp::RUNNING;
    progress |= run_warp(*warp, 4 << random() % 14);
    progress |= was_running && warp->barrier_state != Warp::RUNNING;
  }
  const Block* live = nullptr;
  for (Block& block : cluster) {
    if (!block.live_warps) continue;
    live = &block;
    if (progress) continue;
    if (++block.stalls > MAX_STALLS)
      throw std::runtime_error(text("deadlock in ", block_name(block), describe_warps(block)));
    for (Warp& warp : block.warps) warp.timed_out = true;
  }
  return live;
}

void run_grid(const Program& program, const Launch& launch) {
  std::mt19937 random(launch.seed);
  const u32 size = launch.cluster_size;
  std::vector<u64> waiting(u64(launch.grid[0]) * launch.grid[1] * launch.grid[2] / size);
  std::iota(waiting.begin(), waiting.end(), 0);
  shuffle(waiting, random);
  size_t unfinished = waiting.size();
  size_t places = std::clamp<size_t>(launch.multiprocessors / size, 1, unfinished);
  std::vector<std::vector<Block>> resident(places);
  std::vector<const Block*> live(places);
  for (size_t place = 0; place < places; ++place) {
    resident[place] = std::vector<Block>(size);
    for (u32 rank = 0; rank < size; ++rank) {
      Block& block = resident[place][rank];
      block.program = &program;
      block.launch = &launch;
      block.random = &random;
      block.multiprocessor = place * size + rank;
      block.rank = rank;
      block.cluster = &resident[place];
    }
  }
  const double deadline = std::clock() + launch.time_limit * CLOCKS_PER_SEC;
  for (u64 round = 1; unfinished; ++round) {
    size_t place = random() % places;
    if (!live[place]) {
      if (waiting.empty()) continue;
      for (Block& block : resident[place]) start_block(block, waiting.back() * size + block.rank);
      waiting.pop_back();
    }
    const Block* block = live[place] = run_round(resident[place], random);
    if (!block) --unfinished;
    else if (round % 256 == 0 && std::clock() > deadline)
      throw std::runtime_error(
          text("time limit exceeded in ", block_name(*block), describe_warps(*block)));
  }
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const char* ptx_run(const Program* program,
                                                              const Launch* launch) {
  thread_local std::string message;
  try {
    run_grid(*program, *launch);
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}
