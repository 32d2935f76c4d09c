// The function behind `Plan.native`. It checks the addresses, enters the plan's context and replays its program.
#include "plan.h"

#include <string.h>

enum { LAST_DEFAULT_STREAM = 2, LAST_NUMBER = 0x7fff };

// A green context of the plan's device stays current for a default stream, which would otherwise mean another one.
static bool is_in_context(const Plan *plan, Object stream) {
    Object context = NULL;
    int device = -1;
    if (plan->driver.get_context(&context) || !context) return false;
    if (context == plan->context) return true;
    return (Word)stream <= LAST_DEFAULT_STREAM && !plan->driver.get_device(&device) && (Word)device == plan->device;
}

static int replay(const Plan *plan, Word *values) {
    const Object stream = (Object)values[STREAM];
    int capturing = 0;
    const int status = plan->cudnn && stream ? plan->driver.is_capturing(stream, &capturing) : 0;
    if (status) return status;
    values[CUDNN] = (Word)(capturing ? plan->capturing_cudnn : plan->cudnn);
    const int64_t failure = pycudnn_run(plan->program, values), number = (failure >> 32) + 1;
    return failure ? (int)((number < LAST_NUMBER ? number : LAST_NUMBER) << 16 | (failure & 0xffff)) : 0;
}

int pycudnn_run_plan(const Plan *plan, void *const *operands, void *workspace, void *stream) {
    const double one = 1;
    Word values[OPERANDS + MOST_OPERANDS] = {[STREAM] = (Word)stream};
    memcpy(&values[ALPHA], &one, sizeof one);
    for (Word i = 0; i <= plan->operand_count; ++i) {
        const bool is_workspace = i == plan->operand_count;
        const Word address = (Word)(is_workspace ? workspace : operands ? operands[i] : NULL);
        if (plan->alignments[i] && (!address || address % plan->alignments[i])) return -1 - (int)i;
        values[is_workspace ? WORKSPACE : OPERANDS + i] = address;
    }
    if (is_in_context(plan, stream)) return replay(plan, values);

    int status = plan->driver.push_context(plan->context);
    if (status) return status;
    status = replay(plan, values);
    Object popped;
    plan->driver.pop_context(&popped);
    return status;
}
