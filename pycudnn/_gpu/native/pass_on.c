// Calls torch's own kernel for an operator whose place in the dispatcher we have taken.
//
// Python finds the kernel's C++ function by its mangled name, which spells out the parameters that are assumed here.
#include <string.h>

#include "torch.h"

// A std::optional of a tensor, and of a list of integers.
typedef struct {
    Object implementation;
    bool is_given;
} OptionalTensor;

typedef struct {
    Integers value;
    bool is_given;
} OptionalIntegers;

enum { MOST_ITEMS = 3, MOST_DOUBLES = 2 };

typedef struct {
    // Tensors go by reference and a mask as bytes, so that all but lists and doubles fit in a word.
    Word words[MOST_ARGUMENTS];
    double doubles[MOST_DOUBLES];
    Integers lists[MOST_ARGUMENTS];
    // What those point to.
    OptionalTensor tensors[MOST_ARGUMENTS];
    int64_t items[MOST_ARGUMENTS][MOST_ITEMS];
} Parameters;

static bool read_list(List list, int64_t *items, Integers *read) {
    *read = (Integers){items, 0};
    if (list && (torch.list_size(list, &read->length) || read->length > MOST_ITEMS)) return false;
    for (size_t i = 0; i < read->length; ++i)
        if (torch.list_get_item(list, i, (Word *)&items[i])) return false;
    return true;
}

static bool read_parameters(const char *arguments, const Word *stack, Parameters *p) {
    Word *word = p->words;
    double *number = p->doubles;
    Integers *list = p->lists, mask;
    for (int i = 0; arguments[i]; ++i) switch (arguments[i]) {
        case 't':
            p->tensors[i] = (OptionalTensor){stack[i] ? *(Tensor)unboxed(stack[i]) : NULL, stack[i] != 0};
            *word++ = (Word)&p->tensors[i];
            break;
        case 'L':
        case 'l':
            if (!read_list(arguments[i] == 'L' ? (List)stack[i] : unboxed(stack[i]), p->items[i], list++)) return false;
            break;
        case 'M':
            if (!read_list((List)stack[i], p->items[i], &mask) || mask.length != MOST_ITEMS) return false;
            *word++ = (Word)((mask.items[0] & 1) | (mask.items[1] & 1) << 8 | (mask.items[2] & 1) << 16);
            break;
        case 'D':
        case 'd': memcpy(number++, &stack[i], sizeof *number); break;
        case 'B': *word++ = stack[i] & 1; break;
        default: *word++ = stack[i];
    }
    return true;
}

bool pass_on(const Operator *op, const Word *stack, Tensor *results) {
    // Doubles have registers of their own, and surplus arguments are harmless, so one type serves every such function.
    typedef Returned Scalars(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, double, double);
    typedef Returned Forward(Word, Word, Word, Integers, Integers, Integers, Word, Integers, Word);
    typedef Returned Backward(Word, Word, Word, OptionalIntegers, Integers, Integers, Integers, Word, Integers, Word, Word);

    Parameters p;
    memset(&p, 0, offsetof(Parameters, lists));
    if (op->convention == NO_FUNCTION || !read_parameters(op->arguments, stack, &p)) return false;
    const Word *w = p.words;
    const Integers *l = p.lists;
    Returned returned;
    if (op->convention == CONVOLUTION) {
        returned = ((Forward *)op->torchs_kernel)(w[0], w[1], w[2], l[0], l[1], l[2], w[3], l[3], w[4]);
    } else if (op->convention == CONVOLUTION_BACKWARD) {
        const OptionalIntegers bias_sizes = {l[0], stack[3] != 0};
        returned = ((Backward *)op->torchs_kernel)(w[0], w[1], w[2], bias_sizes, l[1], l[2], l[3], w[3], l[4], w[4], w[5]);
    } else {
        returned = ((Scalars *)op->torchs_kernel)(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10],
                                                  w[11], p.doubles[0], p.doubles[1]);
    }
    for (int i = 0; i < op->results; ++i) results[i] = handle_of(returned.implementations[op->results - 1 - i]);
    return true;
}
