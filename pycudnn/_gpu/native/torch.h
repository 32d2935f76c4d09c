// What C needs of torch: its stable C ABI, and a few C++ functions where that falls short.
#pragma once
#include "entries.h"

// A tensor is the address of an at::Tensor, which holds nothing but the address of its implementation.
typedef Object *Tensor;
typedef void *List;
// It gets its arguments as words and owns them: tensors, lists, and the box around an optional value.
typedef void BoxedKernel(Word *stack, uint64_t arguments, uint64_t results);

// c10::IntArrayRef.
typedef struct {
    const int64_t *items;
    size_t length;
} Integers;

// An at::Tensor, or a std::tuple of them with the last one first. Both come back in the caller's memory, like this.
typedef struct {
    Object implementations[MOST_RESULTS];
} Returned;

// torch/_override/native.py fills this in before any kernel is registered.
typedef struct {
    int (*library_init_impl)(const char *space, const char *key, const char *file, uint32_t line, Object *);
    int (*library_impl)(Object library, const char *name, BoxedKernel *, uint64_t version);
    int (*call_dispatcher)(const char *name, const char *overload, Word *stack, uint64_t version);
    int (*is_defined)(Tensor, bool *);
    int (*get_dim)(Tensor, int64_t *);
    int (*get_sizes)(Tensor, int64_t **), (*get_strides)(Tensor, int64_t **);
    int (*get_dtype)(Tensor, int32_t *), (*get_device_index)(Tensor, int32_t *);
    int (*get_const_data_ptr)(Tensor, void **), (*get_mutable_data_ptr)(Tensor, void **);
    int (*new_undefined)(Tensor *), (*delete_tensor)(Tensor);
    int (*list_size)(List, size_t *), (*list_get_item)(List, size_t, Word *), (*delete_list)(List);
    void (*check)(bool, const char *function, const char *file, uint32_t line, const char *message);

    // The stable ABI cannot free a box, read torch's flags or advance a version, and it prints every exception rather
    // than pass it on.
    void (*delete_box)(void *);
    bool (*flags[4])(Object owner);
    int (*float32_precision)(Object owner, int backend, int operation);
    // The counter of an inference tensor is NULL.
    const Object *(*version_counter)(Tensor);
    void (*bump_version)(Tensor);
    int64_t (*ask_python_for_dim)(Object implementation);
    // The last parameter is an optional device for CUDA, and 0 for the host.
    Returned (*empty_strided)(Integers sizes, Integers strides, int8_t dtype, uint32_t device);
    void *(*begin_catch)(void *exception);
    void (*end_catch)(void);

    Object flag_owner;
    // The implementation of a tensor whose dim() raises the exception that python_errors.c has saved.
    Object raising_tensor;
} Torch;

EXPORT extern Torch pycudnn_torch;
#define torch pycudnn_torch

// How the C++ function of torch's own kernel takes its parameters.
enum { NO_FUNCTION, SCALARS, CONVOLUTION, CONVOLUTION_BACKWARD };

// A row of the table of operators, which torch/_override/native.py writes.
typedef struct {
    // A number for the settings in force, or OFF if every call is to be passed on to torch's own kernel.
    atomic_long settings;
    // A letter for each argument: a Tensor, an optional tensor, a List of integers, an optional list, a list of
    // booleans (Mask), a Boolean, an Integer, a Double, or a double that the program takes as its alpha.
    const char *arguments;
    int64_t results;
    // If an entry may serve sequences of many sizes, these are the places of x and dy among the arguments, or -1.
    int64_t x, dy;
    // The operator that takes the same arguments and a Miss to Python.
    const char *in_python;
    int64_t convention;
    void (*torchs_kernel)(void);
} Operator;
enum { OFF = -1 };

static inline Object unboxed(Word box) { return box ? (Object) * (Word *)box : NULL; }

// Gives a new handle the ownership of a tensor that a C++ function has returned.
static inline Tensor handle_of(Object implementation) {
    Tensor tensor;
    torch.check(!torch.new_undefined(&tensor), __func__, __FILE__, __LINE__, "the host is out of memory");
    *tensor = implementation;
    return tensor;
}

// Runs torch's own kernel, whose exceptions pass through. Returns false if the call is too odd to be made from C.
bool pass_on(const Operator *op, const Word *stack, Tensor *results);

// Returns false, and prints nothing, if torch cannot allocate the tensor.
bool allocate(const Form *form, int64_t device, Tensor *tensor);

// Throws the exception that this thread's last call to Python raised, if it raised one.
void throw_saved_error(void);
