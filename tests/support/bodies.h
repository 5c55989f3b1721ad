/* Protobuf messages as literals. Fields may be named, or given in their order. */
#pragma once

#include "proto/control.pb-c.h"

/* NULL texts are packed as empty ones. */
#define BODY(type, name, ...) (&(type){.base = PROTOBUF_C_MESSAGE_INIT(&name##__descriptor), __VA_ARGS__})
#define CALL(kind, member, ...) BODY(Ctl__Call, ctl__call, 1, CTL__CALL__BODY_##kind, .member = __VA_ARGS__)
#define REGION_SPEC(...) BODY(Ctl__RegionSpec, ctl__region_spec, __VA_ARGS__)
#define BYTES_OF(value) ((ProtobufCBinaryData){sizeof(value), (uint8_t *)&(value)})
