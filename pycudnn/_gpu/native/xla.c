// The handler that XLA calls for each pass of pycudnn.jax. It finds the pass's plan and runs it on XLA's stream.
//
// A call's arguments are the plan's inputs, and its results are the plan's outputs and then the workspace. It has the
// attributes `algorithm` and `key`.
#include "xla.h"

#include <stdatomic.h>
#include <stdio.h>

#include "plan.h"

enum { BUCKETS = 1024, ALGORITHM = 0, KEY, ATTRIBUTES };

static const char FOREIGN_CALL[] = "pycudnn: this call was not made by pycudnn.jax";

// Python owns an entry's memory, and keeps it for the life of the process.
typedef struct Entry {
    Word key, device;
    const Plan *plan;
    const struct Entry *next;
} Entry;

static _Atomic(const Entry *) buckets[BUCKETS];

EXPORT void pycudnn_xla_add(Entry *entry) {
    _Atomic(const Entry *) *bucket = &buckets[entry->key % BUCKETS];
    entry->next = atomic_load(bucket);
    while (!atomic_compare_exchange_weak(bucket, &entry->next, entry)) {
    }
}

static const Plan *find(Word key, Word device) {
    for (const Entry *entry = atomic_load(&buckets[key % BUCKETS]); entry; entry = entry->next)
        if (entry->key == key && entry->device == device) return entry->plan;
    return NULL;
}

static Object fail(const XlaFrame *frame, int code, const char *message) {
    XlaErrorRequest request = {{sizeof request, NULL}, message, code};
    return frame->api->new_error(&request);
}

static const Word *key_of(const XlaFrame *frame) {
    if (frame->attributes.count != ATTRIBUTES || frame->attributes.types[KEY] != XLA_SCALAR) return NULL;
    const XlaScalar *key = frame->attributes.values[KEY];
    return key->dtype == XLA_UINT64 ? key->value : NULL;
}

EXPORT Object pycudnn_xla_handler(XlaFrame *frame) {
    const XlaExtension *extension = frame->head.extension;
    if (extension && extension->type == XLA_METADATA) {
        XlaMetadata *metadata = ((const XlaMetadataExtension *)extension)->metadata;
        metadata->version = (XlaVersion){{sizeof(XlaVersion), NULL}, XLA_MAJOR, XLA_MINOR};
        metadata->traits = XLA_COMMAND_BUFFER_COMPATIBLE;
        return NULL;
    }

    const Word *key = key_of(frame);
    if (!key) return fail(frame, XLA_INVALID_ARGUMENT, FOREIGN_CALL);
    XlaStreamRequest stream = {{sizeof stream, NULL}, frame->context, NULL};
    XlaDeviceRequest device = {{sizeof device, NULL}, frame->context, 0};
    Object error = frame->api->get_stream(&stream);
    if (!error) error = frame->api->get_device(&device);
    if (error) return error;
    const Plan *plan = find(*key, (Word)device.device);
    if (!plan)
        return fail(frame, XLA_NOT_FOUND,
                    "pycudnn: this executable was lowered by another process. Lower its function in this one first");

    const int64_t inputs = frame->arguments.count, outputs = frame->results.count - 1;
    if (outputs < 0 || inputs + outputs != (int64_t)plan->operand_count)
        return fail(frame, XLA_INVALID_ARGUMENT, FOREIGN_CALL);
    void *operands[MOST_OPERANDS];
    for (int64_t i = 0; i < inputs; ++i) operands[i] = frame->arguments.buffers[i]->data;
    for (int64_t i = 0; i < outputs; ++i) operands[inputs + i] = frame->results.buffers[i]->data;
    const int status = pycudnn_run_plan(plan, operands, frame->results.buffers[outputs]->data, stream.stream);
    if (!status) return NULL;
    char message[80];
    if (status < 0) snprintf(message, sizeof message, "pycudnn: buffer %d of a convolution is misaligned", -1 - status);
    else snprintf(message, sizeof message, "pycudnn: a convolution failed with CUDA error %d", status & 0xffff);
    return fail(frame, XLA_INTERNAL, message);
}
