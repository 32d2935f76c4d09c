// Replays a program. It makes no decisions: replay.py and routines.py build every program and own its memory.
#include "replay.h"

#include <pthread.h>
#include <stdlib.h>

EXPORT const int pycudnn_interface = 9;

enum { MOST_WORDS = 96 };
enum { KERNEL, GRAPH, FIXED, MATMUL };

// Calls of a device's libraries take turns, since neither handles nor plans are thread-safe.
typedef struct {
    pthread_mutex_t lock;
    // The handle that was last given a stream, and that stream.
    Object cudnn, stream;
} Queue;

// The code has, for each launch: its kind, a count, and that many pairs that stand for values[source] + offset.
struct Program {
    Queue *queue;
    int (*set_stream)(Object cudnn, Object stream);
    Word launches;
    Word code[];
};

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

int64_t pycudnn_run(const Program *program, const Word *values) {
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
