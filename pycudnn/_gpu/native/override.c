// The kernel of every torch operator that pycudnn serves. It repeats the calls that have an entry, and asks Python
// about the others. All that it knows of an operator is in a table that Python writes.
#include <string.h>

#include "torch.h"

static const uint64_t TORCH_2_11 = (uint64_t)2 << 56 | (uint64_t)11 << 48;
static const Word DOUBLE_ONE = 0x3ff0000000000000;
enum { MOST_OPERATORS = 32 };

Torch pycudnn_torch;
EXPORT Operator pycudnn_operators[MOST_OPERATORS];

// What Python is told about a call that has no entry.
typedef struct {
    // Its length is 0 if the call is too odd to have an entry.
    Key key;
    // The key without the batch and the lengths. Its length is 0 unless x and dy are packed, contiguous sequences.
    Key unsized;
} Miss;

typedef struct {
    const Operator *op;
    const Word *stack;
    Miss miss;
    Sizes sizes;
    // For each argument: where it begins in the key, and its address or its value if the program can take it.
    Word in_key[MOST_ARGUMENTS], values[MOST_ARGUMENTS];
    // What is still to be freed when the kernel ends, by a return or by an exception.
    bool owns_arguments;
    Entry *entry;
    Tensor results[MOST_RESULTS];
} Call;

// ---- The key ----

static void add(Key *key, Word word) { key->words[key->length++] = word; }

static bool add_tensor(Key *key, Tensor tensor, Word *address) {
    bool defined = false;
    // A missing tensor may come as an undefined one, for which the other functions would fail noisily.
    if (!tensor || torch.is_defined(tensor, &defined) || !defined) return add(key, *address = 0), true;
    int64_t axes, *sizes, *strides;
    int32_t dtype, device;
    void *data;
    if (torch.get_dim(tensor, &axes) || axes > MOST_AXES || torch.get_sizes(tensor, &sizes) ||
        torch.get_strides(tensor, &strides) || torch.get_dtype(tensor, &dtype) ||
        torch.get_device_index(tensor, &device) || torch.get_const_data_ptr(tensor, &data))
        return false;
    *address = (Word)data;
    add(key, (Word)(uint32_t)device << 32 | (Word)dtype << 16 | (Word)(axes + 1) << 8 | (data ? *address % 16 : 16));
    for (int64_t i = 0; i < axes; ++i) add(key, (Word)sizes[i]), add(key, (Word)strides[i]);
    return true;
}

static bool add_list(Key *key, List list, Word mask) {
    size_t length = 0;
    if (list && (torch.list_size(list, &length) || length > MOST_AXES)) return false;
    add(key, length);
    for (size_t i = 0; i < length; ++i) {
        Word item;
        if (torch.list_get_item(list, i, &item)) return false;
        add(key, item & mask);
    }
    return true;
}

static bool read_key(Call *call, long settings) {
    enum { CUDA = 1, CONVOLUTIONS = 1 };
    Key *key = &call->miss.key;
    add(key, (Word)settings);
    for (int i = 0; i < 4; ++i) add(key, torch.flags[i](torch.flag_owner));
    add(key, (Word)torch.float32_precision(torch.flag_owner, CUDA, CONVOLUTIONS));
    add(key, (Word)call->op);
    bool fits = true;
    for (int i = 0; fits && call->op->arguments[i]; ++i) {
        const Word argument = call->values[i] = call->stack[i];
        call->in_key[i] = key->length;
        switch (call->op->arguments[i]) {
            case 'T': fits = add_tensor(key, (Tensor)argument, &call->values[i]); break;
            case 't': fits = add_tensor(key, unboxed(argument), &call->values[i]); break;
            case 'L': fits = add_list(key, (List)argument, UINT64_MAX); break;
            case 'l': fits = add_list(key, unboxed(argument), UINT64_MAX); break;
            case 'M': fits = add_list(key, (List)argument, 1); break;
            case 'B': add(key, argument & 1); break;
            case 'd': add(key, argument == DOUBLE_ONE); break;  // A program may be made for just that value.
            default: add(key, argument);
        }
    }
    if (!fits) key->length = 0;
    return fits;
}

// Returns whether the tensor that begins there in a key is a packed, contiguous sequence.
static bool take_out_sizes(Word *tensor, int64_t *batch, int64_t *length) {
    struct { int64_t size, stride; } axes[3];
    if ((tensor[0] >> 8 & 0xff) != 3 + 1) return false;
    memcpy(axes, tensor + 1, sizeof axes);
    *batch = axes[0].size, *length = axes[2].size;
    if (*batch < 1 || *length < 1 || axes[2].stride != 1 || axes[1].stride != *length) return false;
    if (*batch > 1 && axes[0].stride != axes[1].size * *length) return false;
    axes[0].size = axes[0].stride = axes[1].stride = axes[2].size = -1;
    memcpy(tensor + 1, axes, sizeof axes);
    return true;
}

static bool read_sequences(Call *call) {
    const Operator *op = call->op;
    Key *key = &call->miss.unsized;
    Sizes *sizes = &call->sizes;
    int64_t y_batch;
    if (op->x < 0) return false;
    *key = call->miss.key;
    sizes->y_length = 0;
    bool are_packed = take_out_sizes(&key->words[call->in_key[op->x]], &sizes->batch, &sizes->x_length);
    if (are_packed && op->dy >= 0)
        are_packed =
            take_out_sizes(&key->words[call->in_key[op->dy]], &y_batch, &sizes->y_length) && y_batch == sizes->batch;
    if (!are_packed) key->length = 0;
    return are_packed;
}

static Entry *entry_for(Call *call, long settings) {
    if (!read_key(call, settings)) return NULL;
    Entry *entry = acquire(&call->miss.key, NULL);
    return !entry && read_sequences(call) ? acquire(&call->miss.unsized, &call->sizes) : entry;
}

// ---- Repeating a call ----

static Tensor tensor_at(const Call *call, int argument) {
    return call->op->arguments[argument] == 'T' ? (Tensor)call->stack[argument] : unboxed(call->stack[argument]);
}

// Python sees to a tensor that is copied on its first write, and to one that may overlap another.
static bool may_write(const Call *call, const Work *work) {
    const Word *starts = call->values, *extents = work->extents;
    for (int i = 0; work->written >> i; ++i) {
        void *data;
        if (!(work->written >> i & 1) || !extents[i]) continue;
        if (torch.get_mutable_data_ptr(tensor_at(call, i), &data) || (Word)data != starts[i]) return false;
        for (int j = 0; j < MOST_ARGUMENTS; ++j)
            if (j != i && extents[j] && starts[i] < starts[j] + extents[j] && starts[j] < starts[i] + extents[i])
                return false;
    }
    return true;
}

// Autograd must learn of a write, in case it has saved the tensor.
static void advance_versions(const Call *call, const Work *work) {
    for (int i = 0; work->versioned >> i; ++i) {
        const Tensor tensor = work->versioned >> i & 1 ? tensor_at(call, i) : NULL;
        if (tensor && *torch.version_counter(tensor)) torch.bump_version(tensor);
    }
}

static bool allocate_at(const Work *work, const Form *form, Tensor *tensor, Word *address) {
    return allocate(form, work->device, tensor) && !torch.get_const_data_ptr(*tensor, (void **)address);
}

static bool is_of_our_context(const Work *work, Object stream) {
    Object context, green;
    return !work->cuda->context_of(stream, &context, &green) && context == work->context;
}

// A green context runs the primary context's code. It stays current, since it has a default stream of its own.
static bool run_in_context(const Work *work, const Word *values) {
    Object current = work->context;
    if (work->cuda && work->cuda->get_context(&current)) return false;
    if (current == work->context) return !pycudnn_run(work->program, values);
    if (current && !values[STREAM]) {
        int device;
        if (work->cuda->get_device(&device)) return false;
        // Any other context of this device needs code of its own, which Python has.
        if (device == work->device) return is_of_our_context(work, NULL) && !pycudnn_run(work->program, values);
    }
    if (work->cuda->push_context(work->context)) return false;
    const bool failed = pycudnn_run(work->program, values);
    return !work->cuda->pop_context(&current) && !failed;
}

static bool run(Call *call, const Work *work) {
    Object stream = NULL;
    int capture = 0;
    if (work->cuda && work->cuda->current_stream((int32_t)work->device, &stream)) return false;
    // A capture needs a handle of its own and keeps the program alive, which Python sees to.
    if (stream && (work->cuda->is_capturing(stream, &capture) || capture)) return false;
    if (stream && !is_of_our_context(work, stream)) return false;
    if (!may_write(call, work)) return false;

    Word values[OPERANDS + MOST_OPERANDS] = {
        [STREAM] = (Word)stream, [CUDNN] = (Word)work->cudnn, [ALPHA] = DOUBLE_ONE};
    for (int i = 0; call->op->arguments[i]; ++i) values[work->argument_slots[i]] = call->values[i];
    for (int i = 0; i < call->op->results; ++i) {
        const Form *form = &work->results[i];
        Tensor *result = &call->results[i];
        if (form->axes ? !allocate_at(work, form, result, &values[work->result_slots[i]]) : torch.new_undefined(result))
            return false;
    }
    values[ZERO] = 0;

    Tensor workspace = NULL;
    const bool has_memory = !work->workspace.axes || allocate_at(work, &work->workspace, &workspace, &values[WORKSPACE]);
    const bool done = has_memory && run_in_context(work, values);
    if (workspace) torch.delete_tensor(workspace);
    if (done) advance_versions(call, work);
    return done;
}

static bool run_resized(Call *call, const Entry *entry) {
    const Span *span = &entry->span;
    const Sizes *sizes = &call->sizes;
    const Word *first = (const Word *)entry->work.program;
    const Word m = (Word)index_in(&span->batches, sizes->batch), n = (Word)index_in(&span->x_lengths, sizes->x_length);
    Word program[span->words];
    for (Word i = 0; i < span->words; ++i)
        program[i] = first[i] + m * (span->next_batch[i] - first[i]) + n * (span->next_lengths[i] - first[i]);

    Work work = entry->work;
    work.program = (const Program *)program;
    Form *result = &work.results[0];  // y or dx
    result->sizes[0] = sizes->batch;
    result->sizes[2] = call->op->dy < 0 ? y_length_for(span, sizes->x_length) : sizes->x_length;
    result->strides[1] = result->sizes[2];
    result->strides[0] = result->sizes[1] * result->sizes[2];
    return run(call, &work);
}

static void release_entry(Call *call) {
    if (call->entry) release(call->entry);
    call->entry = NULL;
}

static bool repeat(Call *call, long settings) {
    const Entry *entry = call->entry = entry_for(call, settings);
    if (!entry) return false;
    const bool is_ours = entry->work.program;
    atomic_long *counter = entry->counter;
    bool done = is_ours && (entry->span.words ? run_resized(call, entry) : run(call, &entry->work));
    // torch's kernel may throw, or call Python, which may forget the entry.
    release_entry(call);
    if (!is_ours) done = pass_on(call->op, call->stack, call->results);
    if (done && counter) ++*counter;
    return done;
}

// ---- The kernel ----

static void free_results(Call *call) {
    for (int i = 0; i < MOST_RESULTS; ++i) {
        if (call->results[i]) torch.delete_tensor(call->results[i]);
        call->results[i] = NULL;
    }
}

static void free_arguments(Call *call) {
    for (int i = 0; call->owns_arguments && call->op->arguments[i]; ++i) {
        const char kind = call->op->arguments[i];
        const Word argument = call->stack[i];
        if (kind == 'T') torch.delete_tensor((Tensor)argument);
        if (kind == 'L' || kind == 'M') torch.delete_list((List)argument);
        if (kind == 't' && argument) torch.delete_tensor(unboxed(argument));
        if (kind == 'l' && argument) torch.delete_list(unboxed(argument));
        if ((kind == 't' || kind == 'l') && argument) torch.delete_box((void *)argument);
    }
    call->owns_arguments = false;
}

static void free_call(Call *call) { release_entry(call), free_results(call), free_arguments(call); }

static void ask_python(Call *call) {
    Word longer[MOST_ARGUMENTS + 1];
    const size_t count = strlen(call->op->arguments);
    memcpy(longer, call->stack, count * sizeof(Word));
    longer[count] = (Word)&call->miss;
    free_results(call);
    call->owns_arguments = false;
    const bool failed = torch.call_dispatcher(call->op->in_python, "", longer, TORCH_2_11);
    torch.check(!failed, __func__, __FILE__, __LINE__, "pycudnn's kernel failed in its call to Python");
    memcpy(call->results, longer, (size_t)call->op->results * sizeof(Word));
    throw_saved_error();
}

// Whatever fails here is tried again by Python, which recovers or raises the proper exception.
static void kernel(const Operator *op, Word *stack) {
    __attribute__((cleanup(free_call))) Call call;
    call.op = op, call.stack = stack, call.owns_arguments = true, call.entry = NULL;
    call.miss.key.length = call.miss.unsized.length = 0;
    memset(call.results, 0, sizeof call.results);

    const long settings = op->settings;
    if (!(settings == OFF ? pass_on(op, stack, call.results) : repeat(&call, settings))) ask_python(&call);
    free_arguments(&call);
    for (int i = 0; i < op->results; ++i) stack[i] = (Word)call.results[i], call.results[i] = NULL;
}

// A boxed kernel is not told which operator it serves, so each row of the table has a function of its own.
#define EIGHT(F, HIGH) F(HIGH##0) F(HIGH##1) F(HIGH##2) F(HIGH##3) F(HIGH##4) F(HIGH##5) F(HIGH##6) F(HIGH##7)
#define FOR_EACH_ROW(F) EIGHT(F, 00) EIGHT(F, 01) EIGHT(F, 02) EIGHT(F, 03)
#define DEFINE_KERNEL(ROW)                                                      \
    static void kernel_##ROW(Word *stack, uint64_t arguments, uint64_t results) { \
        (void)arguments, (void)results;                                         \
        kernel(&pycudnn_operators[ROW], stack);                                 \
    }
#define NAME_KERNEL(ROW) kernel_##ROW,
FOR_EACH_ROW(DEFINE_KERNEL)
static BoxedKernel *const KERNELS[MOST_OPERATORS] = {FOR_EACH_ROW(NAME_KERNEL)};

// The kernel stays registered until `library` is deleted.
EXPORT int pycudnn_register_kernel(int row, const char *space, const char *name, const char *key, Object *library) {
    return torch.library_init_impl(space, key, __FILE__, __LINE__, library) ||
           torch.library_impl(*library, name, KERNELS[row], TORCH_2_11);
}
