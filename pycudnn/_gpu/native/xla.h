// The part of XLA's foreign function interface that xla.c uses, so that the package builds without JAX.
//
// XLA allocates most of these structs and only ever appends to them, so each ends at the last field that is used here.
// A test compares them with the header in the installed jaxlib.
#pragma once
#include "replay.h"

enum { XLA_MAJOR = 0, XLA_MINOR = 3 };
enum { XLA_METADATA = 1, XLA_COMMAND_BUFFER_COMPATIBLE = 1, XLA_SCALAR = 3, XLA_UINT64 = 9 };
enum { XLA_INVALID_ARGUMENT = 3, XLA_NOT_FOUND = 5, XLA_INTERNAL = 13 };

typedef struct XlaExtension {
    size_t size;
    int type;
    struct XlaExtension *next;
} XlaExtension;

// Most structs begin with this.
typedef struct {
    size_t size;
    XlaExtension *extension;
} XlaHead;

typedef struct {
    XlaHead head;
    int major, minor;
} XlaVersion;

typedef struct {
    size_t size;
    XlaVersion version;
    uint32_t traits;
} XlaMetadata;

typedef struct {
    XlaExtension extension;
    XlaMetadata *metadata;
} XlaMetadataExtension;

typedef struct {
    XlaHead head;
    const char *message;
    int code;
} XlaErrorRequest;

typedef struct {
    XlaHead head;
    Object context, stream;
} XlaStreamRequest;

typedef struct {
    XlaHead head;
    Object context;
    int32_t device;
} XlaDeviceRequest;

// Each function returns an error, or null.
typedef struct {
    XlaHead head;
    XlaVersion version;
    Object internal;
    Object (*new_error)(XlaErrorRequest *);
    Object before_stream[3];
    Object (*get_stream)(XlaStreamRequest *);
    Object before_device[12];
    Object (*get_device)(XlaDeviceRequest *);
} XlaApi;

typedef struct {
    XlaHead head;
    int dtype;
    void *data;
} XlaBuffer;

typedef struct {
    XlaHead head;
    int64_t count;
    Object types;
    XlaBuffer **buffers;
} XlaBuffers;

typedef struct {
    int dtype;
    void *value;
} XlaScalar;

// They are sorted by name.
typedef struct {
    XlaHead head;
    int64_t count;
    int *types;
    Object names;
    void **values;
} XlaAttributes;

typedef struct {
    XlaHead head;
    const XlaApi *api;
    Object context;
    int stage;
    XlaBuffers arguments, results;
    XlaAttributes attributes;
} XlaFrame;
