// Runs the kernel ENTRY on the host. Each thread of a block is a coroutine that runs up to its next barrier.
//
// It is as unhelpful as CUDA allows, so that mistakes show: shared memory starts as NaN, a copy lands only
// when it is waited for and spoils its target until then, and threads run in alternating order.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

struct Copy { void* to; const void* from; int group; };

// Where a coroutine resumes. swapcontext would do, but makes a system call each time.
using JumpBuffer = void* [5];

struct Thread {
    ucontext_t start;
    JumpBuffer saved;
    bool started, finished, waits_for_warp;
    int groups, pending;
    Copy* copies;
};

static const int STACK_BYTES = 64 << 10, MOST_THREADS = 1024, MOST_COPIES = 16 << 10;
static Thread threads[MOST_THREADS];
static JumpBuffer scheduler;
static unsigned char* shared;
static Arguments arguments;

static void require(bool condition, const char* message) {
    if (!condition) fprintf(stderr, "%s\n", message), abort();
}

__attribute__((noipa, no_sanitize("address"))) static void resume(JumpBuffer to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) static void run_until_it_waits(Thread& thread) {
    if (__builtin_setjmp(scheduler)) return;
    if (thread.started) resume(thread.saved);
    thread.started = true;
    setcontext(&thread.start);
}

static unsigned char* shared_memory() { return shared; }
__attribute__((noipa)) static void __syncthreads() {
    if (!__builtin_setjmp(threads[threadIdx.x].saved)) resume(scheduler);
}
static void wait_for_warp() {
    threads[threadIdx.x].waits_for_warp = true;
    __syncthreads();
    threads[threadIdx.x].waits_for_warp = false;
}
static void commit_copies() { ++threads[threadIdx.x].groups; }

static void start_copy(void* to, const void* from) {
    Thread& thread = threads[threadIdx.x];
    require(((size_t)to | (size_t)from) % 16 == 0, "a 16-byte copy is misaligned");
    require(thread.pending < MOST_COPIES, "too many copies are pending");
    if (!thread.copies) thread.copies = (Copy*)malloc(MOST_COPIES * sizeof(Copy));
    memset(to, 0xff, 16);
    thread.copies[thread.pending++] = {to, from, thread.groups};
}

static void land_copies(int groups_left_pending) {
    Thread& thread = threads[threadIdx.x];
    int kept = 0;
    for (int i = 0; i < thread.pending; ++i) {
        const Copy copy = thread.copies[i];
        if (copy.group < thread.groups - groups_left_pending) memcpy(copy.to, copy.from, 16);
        else thread.copies[kept++] = copy;
    }
    thread.pending = kept;
}

static void run_thread() {
    ENTRY(arguments);
    require(threads[threadIdx.x].pending == 0, "a thread ended with copies pending");
    threads[threadIdx.x].finished = true;
    resume(scheduler);
}

// Runs a warp up to the block's next barrier, through any of its own.
static void run_warp(unsigned first, bool backwards) {
    const unsigned lanes = blockDim.x - first < 32 ? blockDim.x - first : 32;
    for (unsigned waiting = lanes; waiting > 0;) {
        waiting = 0;
        for (unsigned lane = 0; lane < lanes; ++lane) {
            threadIdx.x = first + (backwards ? lanes - 1 - lane : lane);
            run_until_it_waits(threads[threadIdx.x]);
            waiting += threads[threadIdx.x].waits_for_warp;
        }
        require(waiting == 0 || waiting == 32, "only some lanes reached an operation of their warp");
    }
}

static void run_block(char* stacks) {
    for (unsigned t = 0; t < blockDim.x; ++t) {
        Thread& thread = threads[t];
        getcontext(&thread.start);
        thread.start.uc_stack = {stacks + t * STACK_BYTES, 0, STACK_BYTES};
        makecontext(&thread.start, run_thread, 0);
        thread.started = thread.finished = false;
        thread.groups = 0;
    }
    for (unsigned finished = 0; finished == 0;) {
        const unsigned warps = (blockDim.x + 31) / 32, backwards = blockIdx.x % 2;
        for (unsigned warp = 0; warp < warps; ++warp) run_warp(32 * (backwards ? warps - 1 - warp : warp), backwards);
        for (unsigned t = 0; t < blockDim.x; ++t) finished += threads[t].finished;
        require(finished == 0 || finished == blockDim.x, "only some threads reached a barrier");
    }
}

struct LaunchConfig { unsigned grid[3], block[3], shared_bytes; };

extern "C" const size_t argument_bytes = sizeof arguments;

// Stands in for cuLaunchKernelEx.
extern "C" int launch(const LaunchConfig* config, void*, void** parameters, void**) {
    const unsigned blocks = config->grid[0], block_threads = config->block[0], shared_bytes = config->shared_bytes;
    require(blocks > 0 && block_threads > 0 && block_threads <= MOST_THREADS, "CUDA refuses this launch shape");
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&turn);
    memcpy(&arguments, parameters[0], sizeof arguments);
    gridDim.x = blocks;
    blockDim.x = block_threads;
    char* stacks = (char*)malloc(size_t(block_threads) * STACK_BYTES);
    shared = (unsigned char*)malloc(shared_bytes);
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        memset(shared, 0xff, shared_bytes);
        run_block(stacks);
    }
    free(shared);
    free(stacks);
    pthread_mutex_unlock(&turn);
    return 0;
}
