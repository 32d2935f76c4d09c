// Programs, which Python builds and C replays.
//
// No header of CUDA, cuDNN or torch is included and none is linked: Python hands over each function's address.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

typedef uint64_t Word;
typedef void *Object;
_Static_assert(sizeof(void *) == sizeof(Word), "an address must fill a word");

// The values that a call brings. The operands' addresses follow.
enum { ZERO, STREAM, CUDNN, ALPHA, BETA, WORKSPACE, OPERANDS };

typedef struct Program Program;

// Returns 0, or the index of the launch that failed in the upper half and its status in the lower.
EXPORT int64_t pycudnn_run(const Program *program, const Word *values);
