// A net plugin of VERSION, from 6 to 9, that passes its calls on to version 10 of the library that
// TEST_PLUGIN_BASE names. It spells the ABI out for itself.
//
// TEST_PLUGIN_FAULT may be init, empty or kernels. TEST_PLUGIN_SETS is a NAME=value for its init.
#define _POSIX_C_SOURCE 200809L
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef void Logger(int, uint64_t, const char*, int, const char*, ...);
typedef void Function(void);

#if VERSION >= 9
typedef size_t MessageSize;
#else
typedef int MessageSize;
#endif
#if VERSION >= 8
typedef size_t MemorySize;
#else
typedef int MemorySize;
#endif

typedef struct {
  char *name, *path;
  uint64_t guid;
  int kinds, global, flush, speed, port;
  float latency;
  int connections, buffers, device_type, device_version, members[5];
  size_t sizes[2];
} BaseProperties;

#if VERSION >= 9
typedef BaseProperties Properties;
#else
typedef struct {
  char *name, *path;
  uint64_t guid;
  int kinds;
#if VERSION >= 8
  int global;
#endif
  int speed, port;
  float latency;
  int connections, buffers;
#if VERSION >= 7
  int device_type, device_version;
#endif
} Properties;
#endif

// The places of the functions in every version's table, after the name.
enum { kInit = 1, kCount, kProperties, kListen, kConnect, kAccept, kRegister, kDmaBuf };
enum { kDeregister = 9, kSend, kReceive, kFlush, kTest, kCloseSend, kCloseReceive, kCloseListen };
enum { kFuse = 19 };

static Function** base;
#define CALL(place, types, ...) ((int(*) types)base[place])(__VA_ARGS__)

static int HasFault(const char* name) {
  const char* fault = getenv("TEST_PLUGIN_FAULT");
  return fault != NULL && strcmp(fault, name) == 0;
}

static void FillTable(void);

static int Init(Logger* log) {
  FillTable();
  const char* sets = getenv("TEST_PLUGIN_SETS");
  if (sets != NULL) {
    const size_t length = strcspn(sets, "=");
    char* name = strndup(sets, length);
    if (name != NULL) setenv(name, sets + length + 1, 1);
    free(name);
  }
  if (HasFault("init")) {
    log(2, 0, __FILE__, __LINE__, "no %s here", "fabric");
    return 2;
  }
  base = (Function**)dlsym(dlopen(getenv("TEST_PLUGIN_BASE"), RTLD_NOW), "ncclNetPlugin_v10");
  return base == NULL ? 2 : CALL(kInit, (Logger*, void*), log, NULL);
}

static int Count(int* count) {
  *count = 0;
  return HasFault("empty") ? 0 : CALL(kCount, (int*), count);
}

static int GetProperties(int nic, Properties* out) {
  BaseProperties in = {0};
  const int result = CALL(kProperties, (int, void*), nic, &in);
#if VERSION >= 9
  *out = in;
#else
  *out = (Properties){.name = in.name,
                      .path = in.path,
                      .guid = in.guid,
                      .kinds = in.kinds,
                      .speed = in.speed,
                      .port = in.port,
                      .connections = in.connections,
                      .buffers = in.buffers};
#endif
#if VERSION >= 7
  out->device_type = HasFault("kernels");
#endif
  return result;
}

static int Listen(int nic, void* handle, void** listener) {
  return CALL(kListen, (int, void*, void**), nic, handle, listener);
}

#if VERSION >= 7
#define AND_DEVICE , void** device
#define HAS_DEVICE (device != NULL && *device == NULL)
#else
#define AND_DEVICE
#define HAS_DEVICE 1
#endif

static int Connect(int nic, void* handle, void** end AND_DEVICE) {
  if (!HAS_DEVICE) return 4;
  return CALL(kConnect, (int, void*, void*, void**, void*), nic, NULL, handle, end, NULL);
}

static int Accept(void* listener, void** end AND_DEVICE) {
  return HAS_DEVICE ? CALL(kAccept, (void*, void**, void*), listener, end, NULL) : 4;
}

static int Register(void* end, void* data, MemorySize size, int kind, void** made) {
  return CALL(kRegister, (void*, void*, size_t, int, void**), end, data, size, kind, made);
}

static int Deregister(void* end, void* made) {
  return CALL(kDeregister, (void*, void*), end, made);
}

static int Send(void* end, void* data, MessageSize size, int tag, void* made, void** request) {
  return CALL(kSend, (void*, void*, size_t, int, void*, void*, void**), end, data, size, tag, made,
              NULL, request);
}

static int Receive(void* end, int count, void** data, const MessageSize* sizes, int* tags,
                   void** made, void** request) {
  size_t wide[8] = {0};
  for (int i = 0; i < count; ++i) wide[i] = sizes[i];
  return CALL(kReceive, (void*, int, void**, size_t*, int*, void**, void*, void**), end, count,
              data, wide, tags, made, NULL, request);
}

static int Flush(void* end, int count, void** data, int* sizes, void** made, void** request) {
  return CALL(kFlush, (void*, int, void**, int*, void**, void**), end, count, data, sizes, made,
              request);
}

static int Test(void* request, int* done, int* sizes) {
  return CALL(kTest, (void*, int*, int*), request, done, sizes);
}

static int CloseSend(void* end) { return CALL(kCloseSend, (void*), end); }
static int CloseReceive(void* end) { return CALL(kCloseReceive, (void*), end); }
static int CloseListen(void* listener) { return CALL(kCloseListen, (void*), listener); }

#if VERSION >= 9
static int Fuse(int* nic, void* members) { return CALL(kFuse, (int*, void*), nic, members); }
#endif

#define NAMED(version) ncclNetPlugin_v##version
#define TABLE(version) NAMED(version)

typedef struct {
  const char* name;
  Function* functions[VERSION >= 9 ? 19 : VERSION >= 7 ? 18 : 16];
} Table;

// As in some real plugins, init fills in the rest.
__attribute__((visibility("default"))) Table TABLE(VERSION) = {"not started", {(Function*)Init}};

static void FillTable(void) {
  TABLE(VERSION) = (Table){
      "old",
      {(Function*)Init, (Function*)Count, (Function*)GetProperties, (Function*)Listen,
       (Function*)Connect, (Function*)Accept, (Function*)Register, NULL, (Function*)Deregister,
       (Function*)Send, (Function*)Receive, (Function*)Flush, (Function*)Test, (Function*)CloseSend,
       (Function*)CloseReceive, (Function*)CloseListen}};
#if VERSION >= 9
  TABLE(VERSION).functions[kFuse - 1] = (Function*)Fuse;
#endif
}
