// Passes XLA's calls on the CPU to our handler, with the stream that only a GPU would have.
//
// It is compiled against jaxlib's own header, and does not compile if xla.h disagrees with that.
#include <xla/ffi/api/c_api.h>

#include "xla.h"

#define SAME(ours, field, theirs, their_field)                                                        \
    _Static_assert(offsetof(ours, field) == offsetof(XLA_FFI_##theirs, their_field) &&                \
                       sizeof(((ours *)0)->field) == sizeof(((XLA_FFI_##theirs *)0)->their_field),    \
                   #ours "." #field)
#define EQUAL(ours, theirs) _Static_assert((int)(ours) == (int)(theirs), #ours)
#define COVERS(ours, theirs) _Static_assert(sizeof(ours) >= XLA_FFI_##theirs##_STRUCT_SIZE, #ours)

EQUAL(XLA_MAJOR, XLA_FFI_API_MAJOR);
_Static_assert(XLA_MINOR <= XLA_FFI_API_MINOR, "XLA_MINOR");
EQUAL(XLA_METADATA, XLA_FFI_Extension_Metadata);
EQUAL(XLA_COMMAND_BUFFER_COMPATIBLE, XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE);
EQUAL(XLA_SCALAR, XLA_FFI_AttrType_SCALAR);
EQUAL(XLA_UINT64, XLA_FFI_DataType_U64);
EQUAL(XLA_INVALID_ARGUMENT, XLA_FFI_Error_Code_INVALID_ARGUMENT);
EQUAL(XLA_NOT_FOUND, XLA_FFI_Error_Code_NOT_FOUND);
EQUAL(XLA_INTERNAL, XLA_FFI_Error_Code_INTERNAL);

SAME(XlaVersion, major, Api_Version, major_version);
SAME(XlaVersion, minor, Api_Version, minor_version);
SAME(XlaMetadata, version, Metadata, api_version);
SAME(XlaMetadata, traits, Metadata, traits);
SAME(XlaMetadataExtension, extension.type, Metadata_Extension, extension_base.type);
SAME(XlaMetadataExtension, metadata, Metadata_Extension, metadata);
SAME(XlaErrorRequest, message, Error_Create_Args, message);
SAME(XlaErrorRequest, code, Error_Create_Args, errc);
SAME(XlaStreamRequest, context, Stream_Get_Args, ctx);
SAME(XlaStreamRequest, stream, Stream_Get_Args, stream);
SAME(XlaDeviceRequest, context, DeviceOrdinal_Get_Args, ctx);
SAME(XlaDeviceRequest, device, DeviceOrdinal_Get_Args, device_ordinal);
SAME(XlaApi, new_error, Api, XLA_FFI_Error_Create);
SAME(XlaApi, get_stream, Api, XLA_FFI_Stream_Get);
SAME(XlaApi, get_device, Api, XLA_FFI_DeviceOrdinal_Get);
SAME(XlaBuffer, data, Buffer, data);
SAME(XlaScalar, dtype, Scalar, dtype);
SAME(XlaScalar, value, Scalar, value);
SAME(XlaFrame, head.size, CallFrame, struct_size);
SAME(XlaFrame, head.extension, CallFrame, extension_start);
SAME(XlaFrame, api, CallFrame, api);
SAME(XlaFrame, context, CallFrame, ctx);
SAME(XlaFrame, arguments.count, CallFrame, args.size);
SAME(XlaFrame, arguments.buffers, CallFrame, args.args);
SAME(XlaFrame, results.count, CallFrame, rets.size);
SAME(XlaFrame, results.buffers, CallFrame, rets.rets);
SAME(XlaFrame, attributes.count, CallFrame, attrs.size);
SAME(XlaFrame, attributes.types, CallFrame, attrs.types);
SAME(XlaFrame, attributes.values, CallFrame, attrs.attrs);
COVERS(XlaErrorRequest, Error_Create_Args);
COVERS(XlaStreamRequest, Stream_Get_Args);
COVERS(XlaDeviceRequest, DeviceOrdinal_Get_Args);

XLA_FFI_Handler *handler;

static XLA_FFI_Error *get_stream(XLA_FFI_Stream_Get_Args *request) {
    request->stream = NULL;
    return NULL;
}

XLA_FFI_Error *with_a_stream(XLA_FFI_CallFrame *frame) {
    if (frame->extension_start) return handler(frame);
    XLA_FFI_Api api = *frame->api;
    XLA_FFI_CallFrame changed = *frame;
    api.XLA_FFI_Stream_Get = get_stream;
    changed.api = &api;
    return handler(&changed);
}
