// Runs the threads of a launch as fibers. x86-64 only.
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <list>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <random>
#include <stdexcept>
#include <vector>

#include "simt.h"

// swapcontext() makes a system call for each switch, which is a hundred times slower than this.
extern "C" void simt_switch(void** save, void* load);
asm(R"(
  .pushsection .text
  .hidden simt_switch
simt_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace simt {
namespace {

constexpr size_t kStackBytes = 16 << 10;
constexpr unsigned kMaxResidentBlocks = 3;

// Opens when all its members that have not yet returned are waiting.
struct Barrier {
  unsigned members = 0, waiting = 0, generation = 0;
  void open_if_full() {
    if (waiting && waiting == members) waiting = 0, ++generation;
  }
};

// Threads that exchange values.
template <unsigned Size>
struct Lanes {
  Barrier barrier;
  uint64_t values[2][Size] = {};
};

struct Wave : Lanes<SIMT_WAVE> {
  unsigned period = 1;  // it advances in one scheduler pass out of this many
  Lanes<ep::kTeam> teams[SIMT_WAVE / ep::kTeam];

  Lanes<ep::kTeam>& team_of(unsigned thread) { return teams[thread % SIMT_WAVE / ep::kTeam]; }
};

struct Block;

struct Fiber {
  Position position;
  Block* block;
  Wave* wave;
  void* stack_pointer;
  const Barrier* waits_on = nullptr;
  unsigned waits_for = 0;
  bool done = false, spinning = false;

  bool runnable() const { return !done && (!waits_on || waits_on->generation != waits_for); }
};

struct Block {
  Barrier barrier;
  std::vector<Wave> waves;
  std::vector<Fiber> fibers;
  std::unique_ptr<char[]> stacks;
  std::map<const void*, std::vector<char>> shared;
};

struct Device {
  std::mt19937 random{1};
  const std::function<void()>* kernel = nullptr;
  Fiber* current = nullptr;
  void* scheduler = nullptr;
  const char* failure = nullptr;
  uint64_t frozen_clock = 0;
  std::optional<std::vector<std::function<void()>>> capture;
};

thread_local Device device;

void wait(Barrier& barrier) {
  device.current->waits_on = &barrier;
  device.current->waits_for = barrier.generation;
  ++barrier.waiting;
  barrier.open_if_full();
  yield();
}

void fiber_main() {
  (*device.kernel)();
  Fiber& fiber = *device.current;
  fiber.done = true;
  Barrier& team = fiber.wave->team_of(fiber.position.thread).barrier;
  for (Barrier* barrier : {&fiber.block->barrier, &fiber.wave->barrier, &team}) {
    --barrier->members;
    barrier->open_if_full();
  }
  yield();
}

void start(Block& block, unsigned index, unsigned blocks, unsigned threads) {
  block.barrier.members = threads;
  block.waves.resize((threads + SIMT_WAVE - 1) / SIMT_WAVE);
  block.stacks.reset(new char[threads * kStackBytes]);
  for (Wave& wave : block.waves) wave.period = 1u << device.random() % 4;
  for (unsigned thread = 0; thread < threads; ++thread) {
    Wave& wave = block.waves[thread / SIMT_WAVE];
    ++wave.barrier.members;
    ++wave.team_of(thread).barrier.members;
    auto** top = reinterpret_cast<void**>(&block.stacks[(thread + 1) * kStackBytes]);
    top[-2] = reinterpret_cast<void*>(fiber_main);  // above the six registers that a switch pops
    block.fibers.push_back({{thread, index, threads, blocks}, &block, &wave, top - 8});
  }
}

// Gives each runnable fiber whose wave is due one turn.
void run_pass(std::list<Block>& resident, unsigned pass) {
  std::vector<Fiber*> runnable;
  for (Block& block : resident) {
    for (Fiber& fiber : block.fibers) {
      if (fiber.runnable()) runnable.push_back(&fiber);
    }
  }
  if (runnable.empty()) throw std::runtime_error("deadlock: threads wait at different barriers");
  std::shuffle(runnable.begin(), runnable.end(), device.random);
  bool only_spinning = true;
  for (Fiber* fiber : runnable) {
    if (pass % fiber->wave->period == 0) {
      fiber->waits_on = nullptr;
      fiber->spinning = false;
      device.current = fiber;
      simt_switch(&device.scheduler, fiber->stack_pointer);
      if (device.failure) throw std::runtime_error(device.failure);
    }
    only_spinning &= fiber->spinning;
  }
  if (only_spinning) sched_yield();
}

void run(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  device.kernel = &kernel;
  device.failure = nullptr;
  std::vector<unsigned> pending(blocks);
  std::iota(pending.begin(), pending.end(), 0);
  std::shuffle(pending.begin(), pending.end(), device.random);
  const unsigned max_resident = 1 + device.random() % kMaxResidentBlocks;
  std::list<Block> resident;
  for (unsigned pass = 0; !pending.empty() || !resident.empty(); ++pass) {
    for (; !pending.empty() && resident.size() < max_resident; pending.pop_back()) {
      start(resident.emplace_back(), pending.back(), blocks, threads);
    }
    run_pass(resident, pass);
    resident.remove_if([](const Block& block) { return block.barrier.members == 0; });
  }
}

void abandon(const char* why) {
  device.failure = why;
  yield();
}

template <unsigned Size>
const uint64_t* exchange(Lanes<Size>& lanes, uint64_t value) {
  uint64_t* values = lanes.values[lanes.barrier.generation % 2];
  values[position().thread % Size] = value;
  if (lanes.barrier.members != Size) abandon("a wave operation ran without all its lanes");
  wait(lanes.barrier);
  return values;
}

}  // namespace

const Position& position() { return device.current->position; }
void yield() { simt_switch(&device.current->stack_pointer, device.scheduler); }
void block_barrier() { wait(device.current->block->barrier); }
void trap() { abandon("the kernel trapped"); }

void spin() {
  device.current->spinning = true;
  yield();
}

void* shared_memory(const void* key, size_t bytes) {
  std::vector<char>& memory = device.current->block->shared[key];
  if (memory.empty()) memory.assign(bytes, 0x01);  // not zero, and still a valid bool
  return memory.data();
}

const uint64_t* wave_exchange(uint64_t value) { return exchange(*device.current->wave, value); }

const uint64_t* team_exchange(uint64_t value) {
  return exchange(device.current->wave->team_of(position().thread), value);
}

uint64_t clock_ticks() {
  using Ticks = std::chrono::duration<uint64_t, std::ratio<1, kClockKhz * 1000>>;
  if (device.frozen_clock) return device.frozen_clock;
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<Ticks>(now).count();
}

void launch(int blocks, int threads, std::function<void()> kernel) {
  if (blocks < 1 || threads < 1 || threads > ep::kMaxBlockThreads)
    throw std::runtime_error("invalid launch");
  if (!device.capture) return run(blocks, threads, kernel);
  device.capture->push_back([=] { run(blocks, threads, kernel); });
}

void seed(unsigned value) { device.random.seed(value); }
void freeze_clock(uint64_t ticks) { device.frozen_clock = ticks; }
void begin_capture() { device.capture.emplace(); }

std::function<void()> end_capture() {
  auto launches = std::move(device.capture.value());
  device.capture.reset();
  return [launches] {
    for (const auto& launch : launches) launch();
  };
}

}  // namespace simt
