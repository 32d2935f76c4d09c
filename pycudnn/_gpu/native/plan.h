// A plan that C can run with no help from Python. native_plan.py writes it and owns its memory.
#pragma once
#include "replay.h"

enum { MOST_OPERANDS = 8 };

typedef struct {
    int (*get_context)(Object *);
    int (*get_device)(int *);
    int (*push_context)(Object);
    int (*pop_context)(Object *);
    int (*is_capturing)(Object stream, int *);
} Driver;

typedef struct {
    Driver driver;
    Object context;
    Word device;
    const Program *program;
    // The second handle serves captures. Both are null if the program does not call cuDNN.
    Object cudnn, capturing_cudnn;
    Word operand_count;
    // For each operand and then for the workspace, what its address must be a multiple of. 0 means that it is unused.
    Word alignments[];
} Plan;

// Returns 0 on success, and -1 - i if address i is null or misaligned. Otherwise the lower 16 bits hold a library's
// status, and the others the number of the launch that failed, from 1.
EXPORT int pycudnn_run_plan(const Plan *plan, void *const *operands, void *workspace, void *stream);
