// Exchanges within a warp, named barriers, mbarriers and the bulk copies that signal them.
#include "decoder.hpp"

namespace {

// The scheduler runs the instruction once all lanes named by its last operand have reached it.
int converge_on_members(Decoder& op) {
  require(op.take("sync"));
  return op.instruction.members = op.slot(op.count() - 1);
}

Handler decode_shuffle(Decoder& op) {
  enum Mode { UP, DOWN, BUTTERFLY, INDEX };
  int mode = op.choose({"up", "down", "bfly", "idx"}), members = converge_on_members(op);
  require(mode >= 0 && op.take("b32"));
  return [=, targets = op.group(0), a = op.slot(1), b = op.slot(2), c = op.slot(3)](Warp& warp,
                                                                                    Mask lanes) {
    Register values, in_range;
    for (int lane = 0; lane < LANES; ++lane) {
      int step = warp[b][lane] & 31, clamp = warp[c][lane] & 31, segment = warp[c][lane] >> 8 & 31;
      int first = lane & segment, bound = first | (clamp & ~segment);
      int source = mode == UP          ? lane - step
                   : mode == DOWN      ? lane + step
                   : mode == BUTTERFLY ? lane ^ step
                                       : first | (step & ~segment);
      in_range[lane] = mode == UP ? source >= bound : source <= bound;
      if (!in_range[lane]) source = lane;
      values[lane] = (lanes & warp[members][lane]) >> source & 1 ? warp[a][source] : POISON;
    }
    warp.write(targets[0], lanes, values);
    if (targets.size() > 1) warp.write(targets[1], lanes, in_range);
    return true;
  };
}

// Gives `reduce(values, members)` to every lane, for each distinct member mask.
template <class Reduce>
Handler across_members(Decoder& op, Reduce reduce) {
  return [=, members = converge_on_members(op), target = op.slot(0), source = op.slot(1)](
             Warp& warp, Mask lanes) {
    while (lanes) {
      Mask team = lanes & warp[members][first_lane(lanes)];
      u64 result = reduce(warp[source], team);
      for_lanes(team, [&](int lane) { warp[target][lane] = result; });
      lanes &= ~team;
    }
    return true;
  };
}

Handler decode_vote(Decoder& op) {
  enum Mode { ALL, ANY, UNIFORM, BALLOT };
  int mode = op.choose({"all", "any", "uni", "ballot"});
  op.take_type();
  return across_members(op, [=](const Register& predicate, Mask team) -> u64 {
    Mask ayes = true_lanes(predicate) & team;
    if (mode == BALLOT) return ayes;
    return mode == ALL ? ayes == team : mode == ANY ? ayes != 0 : ayes == team || !ayes;
  });
}

Handler decode_reduction(Decoder& op) {
  enum Operation { ADD, MIN, MAX, AND, OR, XOR };
  int operation = op.choose({"add", "min", "max", "and", "or", "xor"});
  Type type = op.take_type();
  require(type.is_integer());
  return across_members(op, [=](const Register& values, Mask team) {
    u64 total = values[first_lane(team)];
    for_lanes(team & (team - 1), [&](int lane) {
      u64 value = values[lane];
      if (operation == ADD) total += value;
      else if (operation == AND) total &= value;
      else if (operation == OR) total |= value;
      else if (operation == XOR) total ^= value;
      else if ((type.rank(value) < type.rank(total)) == (operation == MIN)) total = value;
    });
    return total;
  });
}

Handler decode_match(Decoder& op) {
  require(op.take("any"));
  return [members = converge_on_members(op), type = op.take_type(), target = op.slot(0),
          source = op.slot(1)](Warp& warp, Mask lanes) {
    Register peers{};
    for_lanes(lanes, [&](int lane) {
      for_lanes(lanes & warp[members][lane], [&](int other) {
        peers[lane] |= u64(!type.truncate(warp[source][lane] ^ warp[source][other])) << other;
      });
    });
    warp.write(target, lanes, peers);
    return true;
  };
}

Handler decode_election(Decoder& op) {
  return [members = converge_on_members(op), leader = op.slot(0), elected = op.slot(0, 1)](
             Warp& warp, Mask lanes) {
    for_lanes(lanes, [&](int lane) {
      int first = first_lane(lanes & warp[members][lane]);
      warp[leader][lane] = first;
      warp[elected][lane] = lane == first;
    });
    return true;
  };
}

NamedBarrier& arrive_at_barrier(Warp& warp, int lane, u32 id, u32 threads) {
  Block& block = *warp.block;
  if (id >= block.barriers.size()) throw Fault{lane, text("there is no barrier ", id)};
  if (threads % LANES) throw Fault{lane, text(threads, " threads are not whole warps")};
  NamedBarrier& barrier = block.barriers[id];
  auto or_all = [&](u32 count) { return count ? count : LANES * block.warps.size(); };
  if (barrier.arrived && or_all(barrier.threads) != or_all(threads))
    throw Fault{lane, text("barrier ", id, " is counting to ", or_all(barrier.threads), ", not ",
                           or_all(threads))};
  if (barrier.arrived >> warp.index & 1)
    throw Fault{lane, text("the warp arrives twice in one phase of barrier ", id)};
  barrier.threads = threads;
  barrier.arrived |= 1u << warp.index;
  block.stalls = 0;
  return barrier;
}

Handler decode_cluster_barrier(Decoder& op) {
  op.ignore_ordering();
  op.take("aligned");
  op.instruction.members = Instruction::WHOLE_WARP;
  if (op.take("arrive"))
    return [](Warp& warp, Mask lanes) {
      if (warp.cluster_arrivals++ != warp.cluster_waits)
        throw Fault{first_lane(lanes), "the warp arrives twice at the cluster's barrier"};
      return true;
    };
  require(op.take("wait"));
  return [](Warp& warp, Mask) {
    for (Block& block : *warp.block->cluster)
      for (Warp& other : block.warps)
        if (other.alive && other.cluster_arrivals <= warp.cluster_waits) return false;
    ++warp.cluster_waits;
    return true;
  };
}

Handler decode_barrier(Decoder& op) {
  if (op.take("cluster")) return decode_cluster_barrier(op);
  if (op.take("warp")) {
    converge_on_members(op);
    return [](Warp&, Mask) { return true; };
  }
  enum Reduction { COUNT, AND, OR };
  op.ignore({"cta", "aligned", "sync", "u32", "pred"});
  op.instruction.members = Instruction::WHOLE_WARP;
  bool waits = !op.take("arrive"), reduces = op.take("red");
  int reduction = op.choose({"popc", "and", "or"}), id = op.slot(reduces);
  int threads = op.count() > 1 + 2 * reduces ? op.slot(1 + reduces) : -1;
  return [=, target = op.slot(0), vote = op.slot(op.count() - 1)](Warp& warp, Mask lanes) {
    if (warp.barrier_state == Warp::RUNNING) {
      int lane = first_lane(lanes);
      NamedBarrier& barrier =
          arrive_at_barrier(warp, lane, warp[id][lane], threads < 0 ? 0 : warp[threads][lane]);
      if (waits) barrier.waiting |= 1u << warp.index, warp.barrier_state = Warp::AT_BARRIER;
      if (reduces) barrier.votes += __builtin_popcount(true_lanes(warp[vote]) & lanes);
      barrier.voters += __builtin_popcount(lanes);
      release_if_complete(*warp.block, barrier);
    }
    if (warp.barrier_state == Warp::AT_BARRIER) return false;
    warp.barrier_state = Warp::RUNNING;
    u32 votes = warp.barrier_votes;
    if (reduces)
      warp[target].fill(reduction == COUNT ? votes
                        : reduction == AND ? votes == warp.barrier_voters
                                           : votes > 0);
    return true;
  };
}

// The state lives outside shared memory. This marks its place, so that overwriting it is noticed.
constexpr u64 MBARRIER_MARK = POISON - 0xba;

Mbarrier& find_mbarrier(Warp& warp, int lane, const Address& address) {
  const u8* place = address.at(warp, lane, 8);
  u32 tag = address.space == Space::CLUSTER ? u32(warp[address.base][lane]) >> RANK_SHIFT : 0;
  Block& block = tag ? (*warp.block->cluster)[tag - 1] : *warp.block;
  auto found = block.mbarriers.find(place - block.shared.data());
  if (found == block.mbarriers.end()) throw Fault{lane, "the mbarrier is not initialised"};
  if (std::memcmp(place, &MBARRIER_MARK, 8)) throw Fault{lane, "the mbarrier was overwritten"};
  return found->second;
}

void advance_if_complete(Block& block, Mbarrier& barrier) {
  if (!barrier.pending && !barrier.pending_bytes)
    barrier.pending = barrier.expected, ++barrier.phase;
  block.stalls = 0;
}

void expect_bytes(int lane, Mbarrier& barrier, u32 bytes) {
  if ((barrier.pending_bytes += bytes) >= 1 << 20)
    throw Fault{lane, text("an mbarrier cannot await ", barrier.pending_bytes, " bytes")};
}

void arrive_at_mbarrier(Warp& warp, int lane, Mbarrier& barrier, u32 count) {
  if (count > barrier.pending)
    throw Fault{lane, text(count, " arrivals at an mbarrier that awaits ", barrier.pending)};
  barrier.pending -= count;
  advance_if_complete(*warp.block, barrier);
}

// Lands only as many copies as it takes to complete the phase.
void land_copies(Warp& warp, int lane, Mbarrier& barrier, u64 phase) {
  while (!barrier.is_past(phase)) {
    if (barrier.pending) {
      if (barrier.deferred.empty()) return;
      auto [queue, count] = barrier.deferred.front();
      barrier.deferred.pop_front();
      queue->land(count);
      arrive_at_mbarrier(warp, lane, barrier, 1);
    } else {
      if (barrier.bulk_copies.empty()) return;
      BulkCopy copy = barrier.bulk_copies.front();
      barrier.bulk_copies.pop_front();
      std::memcpy(copy.target, copy.source ? copy.source : (const u8*)&copy.value, copy.bytes);
      barrier.pending_bytes -= copy.bytes;
      advance_if_complete(*warp.block, barrier);
    }
  }
}

// As with cp.async, the target holds poison until a wait lands the copy.
Handler decode_bulk_copy(Decoder& op) {
  constexpr u32 ALIGNMENT = 16;
  require(op.choose({"shared::cluster", "shared::cta"}) >= 0);
  require(op.take("global") && op.take("mbarrier::complete_tx::bytes"));
  require(op.count() == 4 + op.take("L2::cache_hint"));
  Address target(op, 0, Space::SHARED), source(op, 1, Space::GLOBAL), signal(op, 3, Space::SHARED);
  return each_lane([=, size = op.slot(2)](Warp& warp, int lane) {
    u32 bytes = warp[size][lane];
    if (bytes % ALIGNMENT)
      throw Fault{lane, text("a bulk copy of ", bytes, " bytes is not a multiple of ", ALIGNMENT)};
    BulkCopy copy{target.at(warp, lane, bytes, ALIGNMENT), source.at(warp, lane, bytes, ALIGNMENT),
                  bytes};
    for (u32 i = 0; i < bytes; i += sizeof POISON)
      std::memcpy(copy.target + i, &POISON, sizeof POISON);
    find_mbarrier(warp, lane, signal).bulk_copies.push_back(copy);
    warp.block->stalls = 0;
  });
}

// Two words for a block of the cluster, which land as a bulk copy does.
Handler decode_async_store(Decoder& op) {
  require(op.take("shared::cluster") && op.take("mbarrier::complete_tx::bytes"));
  const int count = op.take("v4") ? 4 : op.take("v2") ? 2 : 1;
  require(op.take("b32"));
  Address target(op, 0, Space::CLUSTER), signal(op, 2, Space::CLUSTER);
  std::vector<decltype(op.slot(1))> words;
  for (int i = 0; i < count; ++i) words.push_back(op.slot(1, i));
  return each_lane([=](Warp& warp, int lane) {
    auto* first = target.at(warp, lane, 4 * count);
    for (int i = 0; i < count; ++i) {
      BulkCopy copy{first + 4 * i, nullptr, 4, u32(warp[words[i]][lane])};
      std::memcpy(copy.target, &POISON, 4);
      find_mbarrier(warp, lane, signal).bulk_copies.push_back(copy);
    }
    for (Block& block : *warp.block->cluster) block.stalls = 0;
  });
}

Handler decode_mbarrier(Decoder& op) {
  op.ignore_ordering();
  require(op.take("b64"));
  Space space = op.take_space();
  if (op.is("cp.async.mbarrier") && op.take("arrive"))
    return each_lane(
        [address = Address(op, 0, space), counted = op.take("noinc")](Warp& warp, int lane) {
          Mbarrier& barrier = find_mbarrier(warp, lane, address);
          barrier.pending += !counted;
          barrier.deferred.emplace_back(&warp.copies[lane], warp.copies[lane].issued);
        });
  if (op.take("init"))
    return each_lane([address = Address(op, 0, space), count = op.slot(1)](Warp& warp, int lane) {
      u32 expected = warp[count][lane];
      if (!expected || expected >> 20)
        throw Fault{lane, text("an mbarrier cannot count to ", expected)};
      u8* place = address.at(warp, lane, 8);
      std::memcpy(place, &MBARRIER_MARK, 8);
      warp.block->mbarriers[place - warp.block->shared.data()] = {expected, expected, 0, {}};
    });
  if (op.count() == 2 && op.take("expect_tx"))
    return each_lane([address = Address(op, 0, space), bytes = op.slot(1)](Warp& warp, int lane) {
      expect_bytes(lane, find_mbarrier(warp, lane, address), warp[bytes][lane]);
    });
  Address address(op, 1, space);
  if (op.take("arrive")) {
    int bytes = op.take("expect_tx") ? op.slot(2) : -1;
    int count = bytes < 0 && op.count() > 2 ? op.slot(2) : -1;
    return each_lane([=, state = op.slot(0)](Warp& warp, int lane) {
      Mbarrier& barrier = find_mbarrier(warp, lane, address);
      u64 phase = barrier.phase;
      if (bytes >= 0) expect_bytes(lane, barrier, warp[bytes][lane]);
      arrive_at_mbarrier(warp, lane, barrier, count < 0 ? 1 : warp[count][lane]);
      warp[state][lane] = phase;
    });
  }
  bool peeks = op.take("test_wait"), by_parity = op.take("parity");
  require(peeks || op.take("try_wait"));
  return [=, target = op.slot(0), phase = op.slot(2)](Warp& warp, Mask lanes) {
    bool hurried = peeks && warp.impatient;  // so that kernels see both answers
    Register complete{};
    for_lanes(lanes, [&](int lane) {
      u32 awaited = warp[phase][lane];
      if (by_parity && awaited > 1)
        throw Fault{lane, text("the parity is ", awaited, ", not 0 or 1")};
      Mbarrier& barrier = find_mbarrier(warp, lane, address);
      if (!hurried) land_copies(warp, lane, barrier, awaited);
      complete[lane] = barrier.is_past(awaited);
    });
    // Blocking, rather than spinning, is what lets the scheduler see a deadlock.
    bool all_complete = true_lanes(complete) == lanes;
    if (!all_complete && !hurried && !warp.timed_out) return false;
    warp.timed_out = false;
    warp.impatient = all_complete && (*warp.block->random)() % 2;
    warp.write(target, lanes, complete);
    return true;
  };
}

}  // namespace

void release_if_complete(Block& block, NamedBarrier& barrier) {
  u32 arrived = LANES * __builtin_popcount(barrier.arrived);
  if (barrier.threads ? arrived < barrier.threads : block.live_warps & ~barrier.arrived) return;
  for_lanes(barrier.waiting, [&](int index) {
    Warp& warp = block.warps[index];
    warp.barrier_state = Warp::RELEASED;
    warp.barrier_votes = barrier.votes;
    warp.barrier_voters = barrier.voters;
  });
  barrier = {};
}

Handler decode_synchronisation(Decoder& op) {
  if (op.is("shfl")) return decode_shuffle(op);
  if (op.is("vote")) return decode_vote(op);
  if (op.is("redux")) return decode_reduction(op);
  if (op.is("match")) return decode_match(op);
  if (op.is("elect")) return decode_election(op);
  if (op.is("bar") || op.is("barrier")) return decode_barrier(op);
  if (op.is("mbarrier") || op.is("cp.async.mbarrier")) return decode_mbarrier(op);
  if (op.is("cp.async.bulk")) return decode_bulk_copy(op);
  if (op.is("st.async")) return decode_async_store(op);
  if (op.is("activemask") && op.take("b32"))
    return [target = op.slot(0)](Warp& warp, Mask lanes) {
      for_lanes(lanes, [&](int lane) { warp[target][lane] = lanes; });
      return true;
    };
  return {};
}
