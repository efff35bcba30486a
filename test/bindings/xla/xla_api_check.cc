// Checks third_party/xla_api.h against jaxlib's header. test_jax.py passes if this file compiles.

#include <xla/ffi/api/c_api.h>

#include "third_party/xla_api.h"

namespace roundel::xla {

#define SAME_FIELD(Ours, ours, Theirs, theirs)                      \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                sizeof(Ours::ours) == sizeof(Theirs::theirs))
#define SAME_VALUE(ours, theirs) static_assert(static_cast<int>(ours) == (theirs))

static_assert(kMajorVersion == XLA_FFI_API_MAJOR && kMinorVersion <= XLA_FFI_API_MINOR);
static_assert(sizeof(Version) == XLA_FFI_Api_Version_STRUCT_SIZE);
static_assert(sizeof(Frame) == XLA_FFI_CallFrame_STRUCT_SIZE);
static_assert(sizeof(ErrorArguments) == sizeof(XLA_FFI_Error_Create_Args));
static_assert(sizeof(StreamArguments) == XLA_FFI_Stream_Get_Args_STRUCT_SIZE);

// The name of this type differs between versions.
SAME_FIELD(Extension, kind, decltype(XLA_FFI_Metadata_Extension::extension_base), type);
SAME_FIELD(Version, major, XLA_FFI_Api_Version, major_version);
SAME_FIELD(Version, minor, XLA_FFI_Api_Version, minor_version);
SAME_FIELD(Metadata, version, XLA_FFI_Metadata, api_version);
SAME_FIELD(Metadata, traits, XLA_FFI_Metadata, traits);
SAME_FIELD(MetadataExtension, metadata, XLA_FFI_Metadata_Extension, metadata);
SAME_FIELD(ErrorArguments, message, XLA_FFI_Error_Create_Args, message);
SAME_FIELD(ErrorArguments, code, XLA_FFI_Error_Create_Args, errc);
SAME_FIELD(StreamArguments, context, XLA_FFI_Stream_Get_Args, ctx);
SAME_FIELD(StreamArguments, stream, XLA_FFI_Stream_Get_Args, stream);
SAME_FIELD(Api, version, XLA_FFI_Api, api_version);
SAME_FIELD(Api, create_error, XLA_FFI_Api, XLA_FFI_Error_Create);
SAME_FIELD(Api, get_stream, XLA_FFI_Api, XLA_FFI_Stream_Get);
SAME_FIELD(Buffer, type, XLA_FFI_Buffer, dtype);
SAME_FIELD(Buffer, data, XLA_FFI_Buffer, data);
SAME_FIELD(Buffer, rank, XLA_FFI_Buffer, rank);
SAME_FIELD(Buffer, shape, XLA_FFI_Buffer, dims);
SAME_FIELD(Buffers, count, XLA_FFI_Args, size);
SAME_FIELD(Buffers, buffers, XLA_FFI_Args, args);
SAME_FIELD(Buffers, count, XLA_FFI_Rets, size);
SAME_FIELD(Buffers, buffers, XLA_FFI_Rets, rets);
SAME_FIELD(Text, data, XLA_FFI_ByteSpan, ptr);
SAME_FIELD(Text, size, XLA_FFI_ByteSpan, len);
SAME_FIELD(Scalar, type, XLA_FFI_Scalar, dtype);
SAME_FIELD(Scalar, value, XLA_FFI_Scalar, value);
SAME_FIELD(AttributeList, count, XLA_FFI_Attrs, size);
SAME_FIELD(AttributeList, kinds, XLA_FFI_Attrs, types);
SAME_FIELD(AttributeList, names, XLA_FFI_Attrs, names);
SAME_FIELD(AttributeList, values, XLA_FFI_Attrs, attrs);
SAME_FIELD(Frame, extensions, XLA_FFI_CallFrame, extension_start);
SAME_FIELD(Frame, api, XLA_FFI_CallFrame, api);
SAME_FIELD(Frame, context, XLA_FFI_CallFrame, ctx);
SAME_FIELD(Frame, arguments, XLA_FFI_CallFrame, args);
SAME_FIELD(Frame, results, XLA_FFI_CallFrame, rets);
SAME_FIELD(Frame, attributes, XLA_FFI_CallFrame, attrs);

SAME_VALUE(ExtensionKind::metadata, XLA_FFI_Extension_Metadata);
SAME_VALUE(AttributeKind::scalar, XLA_FFI_AttrType_SCALAR);
SAME_VALUE(AttributeKind::string, XLA_FFI_AttrType_STRING);
SAME_VALUE(Code::cancelled, XLA_FFI_Error_Code_CANCELLED);
SAME_VALUE(Code::invalid_argument, XLA_FFI_Error_Code_INVALID_ARGUMENT);
SAME_VALUE(Code::deadline_exceeded, XLA_FFI_Error_Code_DEADLINE_EXCEEDED);
SAME_VALUE(Code::failed_precondition, XLA_FFI_Error_Code_FAILED_PRECONDITION);
SAME_VALUE(Code::aborted, XLA_FFI_Error_Code_ABORTED);
SAME_VALUE(Code::unavailable, XLA_FFI_Error_Code_UNAVAILABLE);
SAME_VALUE(DataType::boolean, XLA_FFI_DataType_PRED);
SAME_VALUE(DataType::int8, XLA_FFI_DataType_S8);
SAME_VALUE(DataType::int16, XLA_FFI_DataType_S16);
SAME_VALUE(DataType::int32, XLA_FFI_DataType_S32);
SAME_VALUE(DataType::int64, XLA_FFI_DataType_S64);
SAME_VALUE(DataType::uint8, XLA_FFI_DataType_U8);
SAME_VALUE(DataType::uint16, XLA_FFI_DataType_U16);
SAME_VALUE(DataType::uint32, XLA_FFI_DataType_U32);
SAME_VALUE(DataType::uint64, XLA_FFI_DataType_U64);
SAME_VALUE(DataType::float16, XLA_FFI_DataType_F16);
SAME_VALUE(DataType::bfloat16, XLA_FFI_DataType_BF16);
SAME_VALUE(DataType::float32, XLA_FFI_DataType_F32);
SAME_VALUE(DataType::float64, XLA_FFI_DataType_F64);
SAME_VALUE(DataType::complex64, XLA_FFI_DataType_C64);
SAME_VALUE(DataType::complex128, XLA_FFI_DataType_C128);
SAME_VALUE(DataType::float8_e4m3fn, XLA_FFI_DataType_F8E4M3FN);
SAME_VALUE(DataType::float8_e4m3fnuz, XLA_FFI_DataType_F8E4M3FNUZ);
SAME_VALUE(DataType::float8_e5m2, XLA_FFI_DataType_F8E5M2);
SAME_VALUE(DataType::float8_e5m2fnuz, XLA_FFI_DataType_F8E5M2FNUZ);
SAME_VALUE(DataType::float8_e8m0fnu, XLA_FFI_DataType_F8E8M0FNU);
SAME_VALUE(DataType::token, XLA_FFI_DataType_TOKEN);

}  // namespace roundel::xla
