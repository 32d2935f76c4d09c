// An entry says how to repeat a call of a torch operator. Its key has all that can change the call's program.
#pragma once
#include <stdatomic.h>

#include "replay.h"

enum { MOST_AXES = 5, MOST_ARGUMENTS = 16, MOST_RESULTS = 5, MOST_OPERANDS = 24 };
// A tensor takes the most words of any argument. The key begins with the settings, the flags and the operator.
enum { MOST_KEY_WORDS = 8 + MOST_ARGUMENTS * (1 + 2 * MOST_AXES) };

typedef struct {
    Word length, words[MOST_KEY_WORDS];
} Key;

// A tensor to allocate. One without axes is not wanted.
typedef struct {
    int64_t axes, dtype, sizes[MOST_AXES], strides[MOST_AXES];
} Form;

// The sizes of a call on sequences. A forward call has no y yet, and gives 0 for its length.
typedef struct {
    int64_t batch, x_length, y_length;
} Sizes;

typedef struct {
    int64_t first, last, step;
} Range;

// The sizes that an entry serves, if its key lacks them. Its program is for the first of each, and each of the
// program's words is linear in them.
typedef struct {
    Range batches, x_lengths, y_lengths;
    // The programs for one step along either range.
    const Word *next_batch, *next_lengths;
    // The length of each program, or 0 if the entry is for one size.
    Word words;
} Span;

typedef struct {
    int (*current_stream)(int32_t device, Object *);
    // For a stream of a green context, this gives the primary context and the green one.
    int (*context_of)(Object stream, Object *, Object *green);
    int (*is_capturing)(Object stream, int *);
    int (*get_context)(Object *), (*get_device)(int *), (*push_context)(Object), (*pop_context)(Object *);
} Cuda;

typedef struct {
    // NULL leaves the call to torch's own kernel.
    const Program *program;
    Object cudnn, context;
    // NULL in tests on the host.
    const Cuda *cuda;
    int64_t device;
    // Which of the program's values each argument and each result gives, or ZERO if it gives none.
    uint8_t argument_slots[MOST_ARGUMENTS], result_slots[MOST_RESULTS];
    Form results[MOST_RESULTS], workspace;
    // A bit for each argument that the program writes, and for each of those whose version a call advances.
    Word written, versioned;
    // If any argument is written, this has the bytes that each of the program's tensors spans.
    Word extents[MOST_ARGUMENTS];
} Work;

typedef struct Entry {
    struct Entry *next;
    atomic_long users;
    Word hash;
    // The table's clock at the last use. Python evicts the entry with the earliest.
    Word last_use;
    // Where the call is counted, if it is.
    atomic_long *counter;
    // If the program is a fallback, Python wants to see the call again from this time of the monotonic clock.
    const _Atomic int64_t *due_ns;
    Span span;
    Work work;
    Key key;
} Entry;

// Returns the newest entry for the key that is not due, or NULL. It stays valid until it is released.
// `sizes` is NULL unless the key lacks them.
Entry *acquire(const Key *key, const Sizes *sizes);
void release(Entry *entry);

int64_t index_in(const Range *range, int64_t size);
int64_t y_length_for(const Span *span, int64_t x_length);
