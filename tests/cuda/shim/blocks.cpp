// Each thread is a fiber. A warp runs as far as it can before the next starts, so that a missing barrier shows.
// This file is built without sanitizers, which would object to the jumps between stacks and to the poisoning.
#include "blocks.h"

#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

Extent threadIdx, blockIdx, blockDim, gridDim;

namespace shim {
namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024, kStackBytes = 128 << 10;

enum State { kNew, kAtShuffle, kAtBarrier, kDone };

// The builtin jumps, unlike swapcontext, make no system call.
using Jump = void* [5];

struct Fiber {
    Jump start, resume;
    State state;
    const char* site;
    unsigned lanes;
    int distance;
    unsigned long long sent, received;
};

Fiber fibers[kMostThreads], *current;
Jump scheduler;
const Kernel* running;
const void* arguments;

[[noreturn, gnu::noinline]] void jump(Jump target) { __builtin_longjmp(target, 1); }

// This frame is never left, so `start` serves every block.
void fiber_main() {
    if (__builtin_setjmp(current->start)) {
        running->run(arguments);
        current->state = kDone, current->site = "the end";
    }
    jump(scheduler);
}

[[gnu::noinline]] void create(Fiber& fiber) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {new char[kStackBytes], 0, kStackBytes};
    makecontext(&context, fiber_main, 0);
    current = &fiber;
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

[[gnu::noinline]] void resume(unsigned thread) {
    current = &fibers[thread];
    threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / (blockDim.x * blockDim.y)};
    if (!__builtin_setjmp(scheduler)) jump(current->state == kNew ? current->start : current->resume);
}

[[gnu::noinline]] void wait(State state, const char* site) {
    current->state = state, current->site = site;
    if (!__builtin_setjmp(current->resume)) jump(scheduler);
}

std::vector<unsigned> ordered(unsigned begin, unsigned end, Order order) {
    static std::minstd_rand random;
    std::vector<unsigned> indices(end - begin);
    std::iota(indices.begin(), indices.end(), begin);
    if (order == kDescending) std::reverse(indices.begin(), indices.end());
    if (order == kScrambled) std::shuffle(indices.begin(), indices.end(), random);
    return indices;
}

void require_together(unsigned begin, unsigned end) {
    const char* site = fibers[begin].site;
    for (unsigned thread = begin; thread < end; ++thread) {
        if (fibers[thread].site == site || !std::strcmp(fibers[thread].site, site)) continue;
        throw std::runtime_error("threads diverged: " + std::to_string(begin) + " is at " + site + ", and " +
                                 std::to_string(thread) + " at " + fibers[thread].site);
    }
}

// Up to a barrier, or the end.
void run_warp(unsigned begin, unsigned end, Order order) {
    for (const auto threads = ordered(begin, end, order);;) {
        for (const unsigned thread : threads) resume(thread);
        require_together(begin, end);
        if (fibers[begin].state != kAtShuffle) return;
        for (const unsigned thread : threads) {
            Fiber& fiber = fibers[thread];
            if (end - begin != kWarp || fiber.lanes != ~0u) throw std::runtime_error("a shuffle lacks a whole warp");
            fiber.received = fibers[thread ^ fiber.distance % kWarp].sent;
        }
    }
}

void run_block(unsigned threads, Order order) {
    for (unsigned thread = 0; thread < threads; ++thread) fibers[thread].state = kNew;
    do {
        for (const unsigned warp : ordered(0, (threads + kWarp - 1) / kWarp, order)) {
            run_warp(warp * kWarp, std::min(threads, (warp + 1) * kWarp), order);
        }
        require_together(0, threads);
    } while (fibers[0].state != kDone);
}

// With NaNs. Not memset, which the sanitizer intercepts: its red zones lie between the arrays.
void poison(char* begin, char* end) {
    for (volatile char* byte = begin; byte < end; ++byte) {
        for (; reinterpret_cast<size_t>(byte) % 8 == 0 && byte + 8 < end; byte += 8) *(volatile long long*)byte = -1;
        *byte = -1;
    }
}

}  // namespace

void barrier(const char* site) { wait(kAtBarrier, site); }

unsigned long long shuffle(const char* site, unsigned lanes, unsigned long long bits, int distance) {
    current->lanes = lanes, current->sent = bits, current->distance = distance;
    wait(kAtShuffle, site);
    return current->received;
}

void run_grid(const Library& library, const Kernel& kernel, const void* parameters, Extent grid, Extent block,
              Schedule schedule) {
    static unsigned created = 0;
    const unsigned threads = block.x * block.y * block.z;
    while (created < threads) create(fibers[created++]);
    if (grid.y != 1 || grid.z != 1) throw std::runtime_error("the shim runs grids of one dimension only");
    running = &kernel, arguments = parameters, gridDim = grid, blockDim = block;
    const unsigned first = schedule.last_blocks ? grid.x - std::min(grid.x, schedule.last_blocks) : 0;
    for (const unsigned index : ordered(first, grid.x, schedule.order)) {
        blockIdx = {index, 0, 0};
        poison(library.shared_begin, library.shared_end);
        run_block(threads, schedule.order);
    }
}

}  // namespace shim
