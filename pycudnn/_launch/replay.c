// Replays pycudnn's programs, and is torch's convolution kernel under enable().
//
// It makes no decisions. Python builds every program and owns its memory; a call that has none goes to Python.
// No header of CUDA, cuDNN or torch is included and none is linked: Python hands over each function's address.
// The Python side is replay.py and routines.py for the first half of this file, and torch/_native.py for the second.
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define EXPORT __attribute__((visibility("default")))

typedef uint64_t Word;
typedef void *Object;
_Static_assert(sizeof(void *) == sizeof(Word), "an address must fill a word");

EXPORT const int pycudnn_interface = 3;

// ---- Programs ----

enum { MOST_WORDS = 96 };
enum { KERNEL, GRAPH, FIXED, MATMUL };
// What a call brings. The operands' addresses follow.
enum { ZERO, STREAM, CUDNN, ALPHA, BETA, WORKSPACE, OPERANDS };

// Calls of a device's libraries take turns, since neither handles nor plans are thread-safe.
typedef struct {
    pthread_mutex_t lock;
    // The handle that was last given a stream, and that stream.
    Object cudnn, stream;
} Queue;

// The code has, for each launch: its kind, a count, and that many pairs that stand for values[source] + offset.
typedef struct {
    Queue *queue;
    int (*set_stream)(Object cudnn, Object stream);
    Word launches;
    Word code[];
} Program;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    Object stream, attributes;
    unsigned attribute_count;
} LaunchConfig;

typedef struct {
    int (*launch)(const LaunchConfig *, Object function, void **parameters, void **extra);
    Object function, attribute;
    Word blocks, threads, shared_bytes;
    Word parameter[MOST_WORDS - 6];
} Kernel;

typedef struct {
    int (*create)(int kind, Object *);
    int (*set)(Object, int attribute, int type, int64_t count, const void *values);
    int (*finalize)(Object);
    int (*execute)(Object cudnn, Object plan, Object pack);
    int (*destroy)(Object);
    Object plan;
    int64_t count;
    // That many tensors, and then the workspace.
    Object addresses[MOST_WORDS - 7];
} Graph;

typedef struct {
    int (*convolve)(Object cudnn, const void *alpha, Object, Object, Object, Object, Object convolution, int algorithm,
                    Object workspace, size_t, const void *beta, Object, Object);
    Object forms[3], convolution;
    Word algorithm, workspace_bytes, is_double;
    Object tensors[3], workspace;
    double alpha, beta;
} Fixed;

typedef struct {
    int (*multiply)(Object cublas, Object product, const void *alpha, Object, Object, Object, Object, const void *beta,
                    Object, Object, Object, Object, Object algorithm, Object workspace, size_t, Object stream);
    int (*set)(Object product, int attribute, const void *value, size_t);
    Object cublas, product, forms[3], algorithm;
    Word workspace_bytes;
    Object matrices[3], bias, addend;
    Word workspace;
} Matmul;

typedef union {
    Word words[MOST_WORDS];
    Kernel kernel;
    Graph graph;
    Fixed fixed;
    Matmul matmul;
} Launch;

static int launch_kernel(Kernel *k, Object stream) {
    const LaunchConfig config = {{(unsigned)k->blocks, 1, 1}, {(unsigned)k->threads, 1, 1}, (unsigned)k->shared_bytes,
                                 stream, k->attribute, k->attribute != NULL};
    void *parameters[] = {k->parameter};
    return k->launch(&config, k->function, parameters, NULL);
}

static int execute_graph(const Graph *g, Object cudnn) {
    enum { VARIANT_PACK = 16, UNIQUE_IDS = 1000, DATA_POINTERS = 1001, PACK_WORKSPACE = 1003, INT64 = 3, VOID_PTR = 6 };
    int64_t ids[sizeof g->addresses / sizeof *g->addresses];
    for (int64_t i = 0; i < g->count; ++i) ids[i] = i + 1;
    Object pack;
    int status = g->create(VARIANT_PACK, &pack);
    if (status) return status;
    status = g->set(pack, UNIQUE_IDS, INT64, g->count, ids);
    if (!status) status = g->set(pack, DATA_POINTERS, VOID_PTR, g->count, g->addresses);
    if (!status) status = g->set(pack, PACK_WORKSPACE, VOID_PTR, 1, &g->addresses[g->count]);
    if (!status) status = g->finalize(pack);
    if (!status) status = g->execute(cudnn, g->plan, pack);
    g->destroy(pack);
    return status;
}

static int convolve(const Fixed *f, Object cudnn) {
    const float narrow[] = {(float)f->alpha, (float)f->beta};
    const void *alpha = f->is_double ? (const void *)&f->alpha : &narrow[0];
    const void *beta = f->is_double ? (const void *)&f->beta : &narrow[1];
    return f->convolve(cudnn, alpha, f->forms[0], f->tensors[0], f->forms[1], f->tensors[1], f->convolution,
                       (int)f->algorithm, f->workspace, f->workspace_bytes, beta, f->forms[2], f->tensors[2]);
}

static int multiply(const Matmul *m, Object stream) {
    enum { BIAS_POINTER = 8, ALIGNMENT = 256 };
    const float one = 1, beta = m->addend ? 1 : 0;
    const Word workspace = m->workspace_bytes ? (m->workspace + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT : 0;
    const int status = m->bias ? m->set(m->product, BIAS_POINTER, &m->bias, sizeof m->bias) : 0;
    if (status) return status;
    return m->multiply(m->cublas, m->product, &one, m->matrices[0], m->forms[0], m->matrices[1], m->forms[1], &beta,
                       m->addend ? m->addend : m->matrices[2], m->forms[2], m->matrices[2], m->forms[2], m->algorithm,
                       (Object)workspace, m->workspace_bytes, stream);
}

static int call_library(const Program *program, Word kind, const Launch *launch, Object cudnn, Object stream) {
    Queue *queue = program->queue;
    int status = 0;
    pthread_mutex_lock(&queue->lock);
    if (kind != MATMUL && (queue->cudnn != cudnn || queue->stream != stream)) {
        status = program->set_stream(cudnn, stream);
        queue->cudnn = status ? NULL : cudnn;
        queue->stream = stream;
    }
    if (!status && kind == GRAPH) status = execute_graph(&launch->graph, cudnn);
    if (!status && kind == FIXED) status = convolve(&launch->fixed, cudnn);
    if (!status && kind == MATMUL) status = multiply(&launch->matmul, stream);
    pthread_mutex_unlock(&queue->lock);
    return status;
}

// One for each device, kept for the life of the process.
EXPORT Queue *pycudnn_new_queue(void) {
    Queue *queue = calloc(1, sizeof *queue);
    if (queue) pthread_mutex_init(&queue->lock, NULL);
    return queue;
}

// Returns 0, or the index of the launch that failed in the upper half and its status in the lower.
EXPORT int64_t pycudnn_run(const Program *program, const Word *values) {
    const Object stream = (Object)values[STREAM], cudnn = (Object)values[CUDNN];
    const Word *code = program->code;
    for (Word index = 0; index < program->launches; ++index) {
        const Word kind = *code++, count = *code++;
        Launch launch;
        for (Word i = 0; i < count; ++i, code += 2) launch.words[i] = values[code[0]] + code[1];
        const int status = kind == KERNEL ? launch_kernel(&launch.kernel, stream)
                                          : call_library(program, kind, &launch, cudnn, stream);
        if (status) return (int64_t)(index << 32 | (uint32_t)status);
    }
    return 0;
}

// ---- The calls that Python has seen, by all that can change their program ----

enum { MOST_AXES = 5, MOST_KEY_WORDS = 80, BUCKETS = 4096 };

typedef struct {
    Word length, words[MOST_KEY_WORDS];
} Key;

// A tensor to allocate. One without axes is not wanted.
typedef struct {
    int64_t axes, dtype, sizes[MOST_AXES], strides[MOST_AXES];
} Form;

typedef struct {
    int (*current_stream)(int32_t device, Object *);
    int (*current_device)(int32_t *);
    int (*raw_alloc)(uint64_t bytes, void **), (*raw_delete)(void *);
    int (*is_capturing)(Object stream, int *);
    int (*get_context)(Object *), (*push_context)(Object), (*pop_context)(Object *);
} Cuda;

// Of a call on sequences. A forward call has no y yet, and gives 0 for its length.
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
    // The length of each program; 0 if the entry is for one size.
    Word words;
} Span;

typedef struct {
    // NULL leaves the call to torch's own kernel.
    const Program *program;
    Object cudnn, context;
    // NULL in tests on the host.
    const Cuda *cuda;
    int64_t device_type, device;
    // The results, and then the workspace.
    Form forms[4];
} Work;

typedef struct Entry {
    struct Entry *next;
    atomic_long users;
    Word hash;
    // By table_clock. Python evicts the entry with the earliest.
    Word last_use;
    // Where the call is counted.
    atomic_long *counter;
    // If the program is a stand-in: from when on, by the monotonic clock, Python wants to see the call again.
    const _Atomic int64_t *due_ns;
    Span span;
    Work work;
    Key key;
} Entry;

static Entry *buckets[BUCKETS];
static Word table_clock;
static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;

static Word hash_of(const Key *key) {
    Word hash = 0;
    for (Word i = 0; i < key->length; ++i) hash = (hash ^ key->words[i] ^ hash >> 32) * 0x9e3779b97f4a7c15u;
    return hash >> 32;
}

static bool is_in(const Range *range, int64_t size) {
    return size >= range->first && size <= range->last && (size - range->first) % range->step == 0;
}

static int64_t index_in(const Range *range, int64_t size) { return (size - range->first) / range->step; }

static int64_t y_length_for(const Span *span, int64_t x_length) {
    return span->y_lengths.first + index_in(&span->x_lengths, x_length) * span->y_lengths.step;
}

static bool covers(const Span *span, const Sizes *sizes) {
    return span->words && is_in(&span->batches, sizes->batch) && is_in(&span->x_lengths, sizes->x_length) &&
           (!sizes->y_length || sizes->y_length == y_length_for(span, sizes->x_length));
}

static bool serves(const Entry *entry, const Key *key, const Sizes *sizes) {
    return (!sizes || covers(&entry->span, sizes)) && !memcmp(&entry->key, key, (1 + key->length) * sizeof(Word));
}

static bool is_due(const Entry *entry) {
    struct timespec now;
    if (!entry->due_ns || clock_gettime(CLOCK_MONOTONIC, &now)) return false;
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec >= *entry->due_ns;
}

// The newest entry for the key that is not due. It stays valid until it is released.
// `sizes` is NULL unless the key lacks them.
static Entry *acquire(const Key *key, const Sizes *sizes) {
    const Word hash = hash_of(key);
    pthread_mutex_lock(&table_lock);
    Entry *entry = buckets[hash % BUCKETS];
    while (entry && (entry->hash != hash || !serves(entry, key, sizes) || is_due(entry))) entry = entry->next;
    if (entry) {
        ++entry->users;
        entry->last_use = ++table_clock;
    }
    pthread_mutex_unlock(&table_lock);
    return entry;
}

static void release(Entry *entry) { --entry->users; }

EXPORT void pycudnn_keep(Entry *entry) {
    entry->hash = hash_of(&entry->key);
    pthread_mutex_lock(&table_lock);
    entry->last_use = ++table_clock;
    entry->next = buckets[entry->hash % BUCKETS];
    buckets[entry->hash % BUCKETS] = entry;
    pthread_mutex_unlock(&table_lock);
}

// Returns once no thread uses the entry, so that Python can free it and its program.
EXPORT void pycudnn_forget(Entry *entry) {
    pthread_mutex_lock(&table_lock);
    Entry **link = &buckets[entry->hash % BUCKETS];
    while (*link && *link != entry) link = &(*link)->next;
    if (*link) *link = entry->next;
    pthread_mutex_unlock(&table_lock);
    while (entry->users) sched_yield();
}

// ---- torch's kernels, on its stable C ABI ----
//
// A boxed kernel gets its arguments as words and owns them: tensors, lists, and the box around an optional value.

typedef void *Tensor, *List;
typedef void BoxedKernel(Word *stack, uint64_t arguments, uint64_t results);
static const uint64_t TORCH_2_11 = (uint64_t)2 << 56 | (uint64_t)11 << 48;

#define INTEGERS const int64_t *, int64_t
#define GEOMETRY INTEGERS, INTEGERS, INTEGERS, int32_t transposed, INTEGERS, int64_t groups

// Python fills this in before the kernels are registered, and from then on changes only `settings`.
EXPORT struct {
    // Stands for what enable() or disable() was last given.
    atomic_long settings;
    int (*library_init_impl)(const char *space, const char *key, const char *file, uint32_t line, Object *);
    int (*library_impl)(Object library, const char *name, BoxedKernel *, uint64_t version);
    int (*call_dispatcher)(const char *name, const char *overload, Word *stack, uint64_t version);
    int (*is_defined)(Tensor, bool *);
    int (*get_dim)(Tensor, int64_t *);
    int (*get_sizes)(Tensor, int64_t **), (*get_strides)(Tensor, int64_t **);
    int (*get_dtype)(Tensor, int32_t *), (*get_device_index)(Tensor, int32_t *);
    int (*get_const_data_ptr)(Tensor, void **);
    int (*empty_strided)(int64_t, const int64_t *, const int64_t *, int32_t, int32_t type, int32_t index, Tensor *);
    int (*new_undefined)(Tensor *), (*delete_tensor)(Tensor);
    int (*list_size)(List, size_t *), (*list_get_item)(List, size_t, Word *), (*delete_list)(List);
    void (*check)(bool, const char *function, const char *file, uint32_t line, const char *message);
    int (*convolution)(Tensor, Tensor, Tensor *bias, GEOMETRY, Tensor *);
    int (*convolution_backward)(Tensor, Tensor, Tensor, const int64_t **bias_sizes, int64_t, GEOMETRY,
                                const int32_t *mask, int64_t, Tensor *, Tensor *, Tensor *);
    // The stable ABI cannot free a box, read torch's flags or pass on an exception. These C++ functions can.
    void (*delete_box)(void *);
    Object flag_owner;
    bool (*flags[4])(Object owner);
    int (*float32_precision)(Object owner, int backend, int operation);
    int64_t (*ask_python_for_dim)(Object tensor_impl);
} pycudnn_torch;
#define torch pycudnn_torch

enum { MOST_ARGUMENTS = 11 };

typedef struct {
    // A letter for each argument: a Tensor, an optional tensor, a List of integers, an optional list, a list of
    // booleans (Mask), a Boolean or an Integer.
    const char *arguments;
    int results;
    const char *in_python;
} Schema;

static const Schema FORWARD = {"TTtLLLBLI", 1, "pycudnn::_first_convolution"};
static const Schema BACKWARD = {"TTTlLLLBLIM", 3, "pycudnn::_first_convolution_backward"};

// What Python is told about a call that has no entry, and what it answers.
typedef struct {
    // If the call raised an exception: a tensor whose dim() raises it again.
    Object raising;
    // Its length is 0 if the call is too odd to have an entry.
    Key key;
    // The key without the batch and the lengths. Its length is 0 unless x and dy are packed, contiguous sequences.
    Key unsized;
} Miss;

typedef struct {
    Miss miss;
    Sizes sizes;
    Word values[OPERANDS + 6];
    // Where each argument begins in the key. A list is there as its length and then its items.
    const int64_t *in_key[MOST_ARGUMENTS];
} Call;

static void add(Key *key, Word word) { key->words[key->length++] = word; }

static bool add_tensor(Key *key, Tensor tensor, Word *address) {
    bool defined = false;
    // A missing bias may come as an undefined tensor, and a shim call that fails takes milliseconds.
    if (!tensor || torch.is_defined(tensor, &defined) || !defined) return add(key, 0), true;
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
    if (list && (torch.list_size(list, &length) || length > 3)) return false;
    add(key, length);
    for (size_t i = 0; i < length; ++i) {
        Word item;
        if (torch.list_get_item(list, i, &item)) return false;
        add(key, item & mask);
    }
    return true;
}

static Object unboxed(Word box) { return box ? (Object) * (Word *)box : NULL; }

// The key of a backward call is the longest: 7 words, 3 tensors of 11, 6 lists of 4 and 2 scalars.
static bool read_call(const Schema *schema, const Word *stack, Call *call) {
    enum { CUDA = 1, CONVOLUTION = 1 };
    Key *key = &call->miss.key;
    add(key, (Word)torch.settings);
    for (int i = 0; i < 4; ++i) add(key, torch.flags[i](torch.flag_owner));
    add(key, (Word)torch.float32_precision(torch.flag_owner, CUDA, CONVOLUTION));
    add(key, (Word)schema->results);
    bool fits = true;
    for (int i = 0; fits && schema->arguments[i]; ++i) {
        call->in_key[i] = (const int64_t *)&key->words[key->length];
        switch (schema->arguments[i]) {
            case 'T': fits = add_tensor(key, (Tensor)stack[i], &call->values[OPERANDS + i]); break;
            case 't': fits = add_tensor(key, unboxed(stack[i]), &call->values[OPERANDS + i]); break;
            case 'L': fits = add_list(key, (List)stack[i], UINT64_MAX); break;
            case 'l': fits = add_list(key, unboxed(stack[i]), UINT64_MAX); break;
            case 'M': fits = add_list(key, (List)stack[i], 1); break;
            case 'B': add(key, stack[i] & 1); break;
            default: add(key, stack[i]);
        }
    }
    if (!fits) key->length = 0;
    return fits;
}

// Returns whether the tensor that begins there in the call's key is a packed, contiguous sequence.
static bool take_out_sizes(Call *call, const int64_t *tensor, int64_t *batch, int64_t *length) {
    struct { int64_t size, stride; } axes[3];
    if ((tensor[0] >> 8 & 0xff) != 3 + 1) return false;
    memcpy(axes, tensor + 1, sizeof axes);
    *batch = axes[0].size, *length = axes[2].size;
    if (*batch < 1 || *length < 1 || axes[2].stride != 1 || axes[1].stride != *length) return false;
    if (*batch > 1 && axes[0].stride != axes[1].size * *length) return false;
    axes[0].size = axes[0].stride = axes[1].stride = axes[2].size = -1;
    memcpy(&call->miss.unsized.words[(const Word *)tensor + 1 - call->miss.key.words], axes, sizeof axes);
    return true;
}

static bool read_sequences(const Schema *schema, Call *call) {
    Sizes *sizes = &call->sizes;
    int64_t y_batch;
    call->miss.unsized = call->miss.key;
    sizes->y_length = 0;
    bool are_packed = take_out_sizes(call, call->in_key[schema == &BACKWARD], &sizes->batch, &sizes->x_length);
    if (are_packed && schema == &BACKWARD)
        are_packed = take_out_sizes(call, call->in_key[0], &y_batch, &sizes->y_length) && y_batch == sizes->batch;
    if (!are_packed) call->miss.unsized.length = 0;
    return are_packed;
}

static Entry *entry_for(const Schema *schema, const Word *stack, Call *call) {
    if (!read_call(schema, stack, call)) return NULL;
    Entry *entry = acquire(&call->miss.key, NULL);
    return !entry && read_sequences(schema, call) ? acquire(&call->miss.unsized, &call->sizes) : entry;
}

static void free_arguments(const Schema *schema, const Word *stack) {
    for (int i = 0; schema->arguments[i]; ++i) {
        const char kind = schema->arguments[i];
        if (kind == 'T') torch.delete_tensor((Tensor)stack[i]);
        if (kind == 'L' || kind == 'M') torch.delete_list((List)stack[i]);
        if (kind == 't' && stack[i]) torch.delete_tensor(unboxed(stack[i]));
        if (kind == 'l' && stack[i]) torch.delete_list(unboxed(stack[i]));
        if ((kind == 't' || kind == 'l') && stack[i]) torch.delete_box((void *)stack[i]);
    }
}

static bool allocate(const Work *work, const Form *form, Tensor *tensor, Word *address) {
    void *data = NULL;
    const bool failed = torch.empty_strided(form->axes, form->sizes, form->strides, (int32_t)form->dtype,
                                            (int32_t)work->device_type, (int32_t)work->device, tensor) ||
                        torch.get_const_data_ptr(*tensor, &data);
    *address = (Word)data;
    return !failed;
}

static bool run_on_device(const Work *work, const Word *values) {
    Object current = work->context;
    if (work->cuda && work->cuda->get_context(&current)) return false;
    if (current == work->context) return !pycudnn_run(work->program, values);
    if (work->cuda->push_context(work->context)) return false;
    const bool failed = pycudnn_run(work->program, values);
    return !work->cuda->pop_context(&current) && !failed;
}

// Memory without a tensor around it costs less, but torch gives that only on its current device.
static bool run_with_workspace(const Work *work, Word *values) {
    const Form *form = &work->forms[3];
    int32_t device;
    bool done;
    if (work->cuda && !work->cuda->current_device(&device) && device == work->device) {
        void *memory;
        if (work->cuda->raw_alloc((uint64_t)form->sizes[0], &memory)) return false;
        values[WORKSPACE] = (Word)memory;
        done = run_on_device(work, values);
        work->cuda->raw_delete(memory);
    } else {
        Tensor tensor = NULL;
        done = allocate(work, form, &tensor, &values[WORKSPACE]) && run_on_device(work, values);
        if (tensor) torch.delete_tensor(tensor);
    }
    return done;
}

static bool run_program(const Schema *schema, const Work *work, Word *values, Tensor *results) {
    Object stream = NULL;
    int capture = 0;
    if (work->cuda && work->cuda->current_stream((int32_t)work->device, &stream)) return false;
    // A capture needs a handle of its own and keeps the program alive, which Python sees to.
    if (stream && (work->cuda->is_capturing(stream, &capture) || capture)) return false;
    const double one = 1;
    memcpy(&values[ALPHA], &one, sizeof one);
    values[STREAM] = (Word)stream;
    values[CUDNN] = (Word)work->cudnn;

    bool done = true;
    for (int i = 0; done && i < schema->results; ++i) {
        const Form *form = &work->forms[i];
        done = form->axes ? allocate(work, form, &results[i], &values[OPERANDS + 3 + i])
                          : !torch.new_undefined(&results[i]);
    }
    return done && (work->forms[3].axes ? run_with_workspace(work, values) : run_on_device(work, values));
}

static bool run_resized(const Schema *schema, const Entry *entry, Call *call, Tensor *results) {
    const Span *span = &entry->span;
    const Sizes *sizes = &call->sizes;
    const Word *first = (const Word *)entry->work.program;
    const Word m = (Word)index_in(&span->batches, sizes->batch), n = (Word)index_in(&span->x_lengths, sizes->x_length);
    Word program[span->words];
    for (Word i = 0; i < span->words; ++i)
        program[i] = first[i] + m * (span->next_batch[i] - first[i]) + n * (span->next_lengths[i] - first[i]);

    Work work = entry->work;
    work.program = (const Program *)program;
    Form *result = &work.forms[0];  // y or dx
    result->sizes[0] = sizes->batch;
    result->sizes[2] = schema == &FORWARD ? y_length_for(span, sizes->x_length) : sizes->x_length;
    result->strides[1] = result->sizes[2];
    result->strides[0] = result->sizes[1] * result->sizes[2];
    return run_program(schema, &work, call->values, results);
}

static bool run_torchs_kernel(const Schema *schema, const Word *stack, const Call *call, Tensor *results) {
#define LIST(i) call->in_key[i] + 1, call->in_key[i][0]
    const Tensor first = (Tensor)stack[0], second = (Tensor)stack[1];
    if (schema == &FORWARD) {
        Tensor bias = unboxed(stack[2]);
        return !torch.convolution(first, second, bias ? &bias : NULL, LIST(3), LIST(4), LIST(5),
                                  (int32_t)*call->in_key[6], LIST(7), *call->in_key[8], results);
    }
    const int64_t *bias_sizes = call->in_key[3] + 1, *need = call->in_key[10] + 1;
    const int32_t mask[] = {(int32_t)need[0], (int32_t)need[1], (int32_t)need[2]};
    return !torch.convolution_backward(first, second, (Tensor)stack[2], stack[3] ? &bias_sizes : NULL,
                                       call->in_key[3][0], LIST(4), LIST(5), LIST(6), (int32_t)*call->in_key[7],
                                       LIST(8), *call->in_key[9], mask, 3, &results[0], &results[1], &results[2]);
#undef LIST
}

// An exception unwinds through this frame and its callers, so nothing is held by then.
static void ask_python(const Schema *schema, Word *stack, Miss *miss) {
    Word longer[MOST_ARGUMENTS + 1];
    const size_t count = strlen(schema->arguments);
    memcpy(longer, stack, count * sizeof(Word));
    longer[count] = (Word)miss;
    const bool failed = torch.call_dispatcher(schema->in_python, "", longer, TORCH_2_11);
    if (!failed && !miss->raising) {
        memcpy(stack, longer, (size_t)schema->results * sizeof(Word));
        return;
    }
    for (int i = 0; !failed && i < schema->results; ++i) torch.delete_tensor((Tensor)longer[i]);
    if (miss->raising) torch.ask_python_for_dim(miss->raising);
    torch.check(false, __func__, __FILE__, __LINE__, "pycudnn's kernel failed in its call to Python");
}

// Whatever fails here is tried again by Python, which recovers or raises the proper exception.
static void kernel(const Schema *schema, Word *stack) {
    Call call;
    call.miss.raising = NULL;
    call.miss.key.length = call.miss.unsized.length = 0;
    memset(call.values, 0, sizeof call.values);
    Entry *entry = entry_for(schema, stack, &call);
    Tensor results[3] = {NULL, NULL, NULL};
    bool done = false;
    if (entry) {
        // torch's kernel may call Python, which may forget the entry.
        const bool is_ours = entry->work.program;
        atomic_long *counter = entry->counter;
        if (entry->span.words) done = run_resized(schema, entry, &call, results);
        else done = is_ours && run_program(schema, &entry->work, call.values, results);
        release(entry);
        if (!is_ours) done = run_torchs_kernel(schema, stack, &call, results);
        if (done && counter) ++*counter;
    }
    if (done) free_arguments(schema, stack);
    for (int i = 0; i < schema->results; ++i) {
        if (done) stack[i] = (Word)results[i];
        else if (results[i]) torch.delete_tensor(results[i]);
    }
    if (!done) ask_python(schema, stack, &call.miss);
}

static void forward(Word *stack, uint64_t arguments, uint64_t results) {
    (void)arguments, (void)results;
    kernel(&FORWARD, stack);
}

static void backward(Word *stack, uint64_t arguments, uint64_t results) {
    (void)arguments, (void)results;
    kernel(&BACKWARD, stack);
}

// The kernels stay until `library` is deleted.
EXPORT int pycudnn_register_kernels(const char *dispatch_key, Object *library) {
    return torch.library_init_impl("aten", dispatch_key, __FILE__, __LINE__, library) ||
           torch.library_impl(*library, "convolution", forward, TORCH_2_11) ||
           torch.library_impl(*library, "convolution_backward", backward, TORCH_2_11);
}
