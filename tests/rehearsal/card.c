// A card that computes nothing. It stands in for CUDA's runtime and driver, cuBLAS and NCCL.
// Memory is counted but never touched, and kernels are loaded but never run.
// card.py fills in `card`, and adds a function that returns 0 for each one that is missing here.

#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

struct {
  long capability, bytes, shared_bytes, processors, held_back;  // what kind of card this is
  long launches, waits, collectives;                            // what it has been asked for
  long answer;                                                  // what a bool is read as
} card;

static __thread int current_device;
static __thread cudaError_t last_error;

static int new_handle(void *handle) {
  static long next = 4096;
  *(long *)handle = __sync_add_and_fetch(&next, 64);
  return 0;
}

// card.py makes these the bodies of the functions that start work on the card, or wait for it.
long launch(void) { __sync_add_and_fetch(&card.launches, 1); return 0; }
long wait_for_card(void) { __sync_add_and_fetch(&card.waits, 1); return 0; }

// The device

cudaError_t cudaGetDeviceCount(int *count) { *count = 8; return 0; }
cudaError_t cudaGetDevice(int *device) { *device = current_device; return 0; }
cudaError_t cudaSetDevice(int device) { current_device = device; return 0; }
cudaError_t cudaDriverGetVersion(int *version) { *version = CUDART_VERSION; return 0; }
cudaError_t cudaRuntimeGetVersion(int *version) { *version = CUDART_VERSION; return 0; }
const char *cudaGetErrorString(cudaError_t error) { return "an error of the mock card"; }
const char *cudaGetErrorName(cudaError_t error) { return "cudaErrorOfTheMockCard"; }
int cuDriverGetVersion(int *version) { *version = CUDART_VERSION; return 0; }
int cuDeviceGet(int *device, int number) { *device = number; return 0; }
int cuCtxGetDevice(int *device) { *device = current_device; return 0; }
int cuCtxGetCurrent(void **context) { *context = &card; return 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0;
  *active = 1;
  return 0;
}

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = 0;
  return error;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "mock card",
      .major = card.capability / 10,
      .minor = card.capability % 10,
      .totalGlobalMem = card.bytes,
      .multiProcessorCount = card.processors,
      .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = card.shared_bytes,
      .sharedMemPerMultiprocessor = card.shared_bytes + 1024,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .l2CacheSize = 50 << 20,
      .memoryBusWidth = 5120,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535},
  };
  return 0;
}

static int attribute(enum cudaDeviceAttr which) {
  struct cudaDeviceProp p;
  cudaGetDeviceProperties(&p, 0);
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return p.major;
    case cudaDevAttrComputeCapabilityMinor: return p.minor;
    case cudaDevAttrMultiProcessorCount: return p.multiProcessorCount;
    case cudaDevAttrMaxSharedMemoryPerBlock: return p.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return p.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return p.sharedMemPerMultiprocessor;
    case cudaDevAttrWarpSize: return p.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return p.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return p.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxRegistersPerBlock: return p.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return p.regsPerMultiprocessor;
    case cudaDevAttrGlobalMemoryBusWidth: return p.memoryBusWidth;
    case cudaDevAttrMaxBlockDimX ... cudaDevAttrMaxBlockDimZ:
      return p.maxThreadsDim[which - cudaDevAttrMaxBlockDimX];
    case cudaDevAttrMaxGridDimX ... cudaDevAttrMaxGridDimZ:
      return p.maxGridSize[which - cudaDevAttrMaxGridDimX];
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 2000000;
    default: return 0;
  }
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
  *value = attribute(which);
  return 0;
}

int cuDeviceGetAttribute(int *value, int which, int device) {
  return cudaDeviceGetAttribute(value, which, device);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return 0;
}

// Memory. Its pages may not be touched, so the CPU crashes on a device's pointer, as on a real card.

enum { MOST_BLOCKS = 65536 };
static struct { char *start; size_t bytes; } blocks[MOST_BLOCKS];
static int block_count;
static size_t used;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  *available = card.bytes - card.held_back - used;
  *total = card.bytes;
  return 0;
}

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
  pthread_mutex_lock(&blocks_lock);
  int fits = used + bytes <= card.bytes - card.held_back && block_count < MOST_BLOCKS;
  if (fits) {
    *pointer = mmap(0, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    blocks[block_count].start = *pointer;
    blocks[block_count++].bytes = bytes;
    used += bytes;
  }
  pthread_mutex_unlock(&blocks_lock);
  return fits ? 0 : (last_error = cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void *pointer) {
  pthread_mutex_lock(&blocks_lock);
  for (int i = 0; i < block_count; i++) {
    if (blocks[i].start != pointer) continue;
    munmap(pointer, blocks[i].bytes);
    used -= blocks[i].bytes;
    blocks[i] = blocks[--block_count];
    break;
  }
  pthread_mutex_unlock(&blocks_lock);
  return 0;
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) {
  return posix_memalign(pointer, 4096, bytes) ? cudaErrorMemoryAllocation : 0;
}

static int is_on_card(const char *pointer) {
  int found = 0;
  pthread_mutex_lock(&blocks_lock);
  for (int i = 0; i < block_count && !found; i++)
    found = pointer >= blocks[i].start && pointer < blocks[i].start + blocks[i].bytes;
  pthread_mutex_unlock(&blocks_lock);
  return found;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer) {
  *found = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
  if (is_on_card(pointer))
    *found = (struct cudaPointerAttributes){cudaMemoryTypeDevice, current_device, (void *)pointer};
  return 0;
}

// Triton asks this of each tensor that it gives a kernel. 1 is CUDA_ERROR_INVALID_VALUE.
int cuPointerGetAttribute(const char **on_card, int which, const char *pointer) {
  *on_card = pointer;
  return is_on_card(pointer) ? 0 : 1;
}

// A read gives zeros, with three exceptions. One byte is `card.answer`. What was only just sent and
// broadcast comes back, since DDP learns its buckets' order in that way. And a large read, which
// only a save makes, leaves its pages untouched.
enum { LARGE = 4 << 20 };
static char last_sent[65536];
static const void *last_broadcast;

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (kind == cudaMemcpyHostToDevice && bytes <= sizeof last_sent) memcpy(last_sent, from, bytes);
  if (kind == cudaMemcpyDeviceToDevice) launch();
  if (kind != cudaMemcpyDeviceToHost) return 0;
  if (from == last_broadcast && bytes <= sizeof last_sent) {
    memcpy(to, last_sent, bytes);
    last_broadcast = 0;
  } else if (bytes < LARGE) {
    memset(to, bytes == 1 && card.answer, bytes);
  }
  return 0;
}

// Streams and events

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  return new_handle(stream);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return 0;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = cudaStreamCaptureStatusNone;
  return 0;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *count) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  return new_handle(event);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 20;  // long, so that Inductor times each kernel only a few times
  return 0;
}

// Kernels

void **__cudaRegisterFatBinary(void *binary) { static void *handle; return &handle; }
int cuModuleLoad(void **module, const char *path) { return new_handle(module); }
int cuModuleLoadData(void **module, const void *image) { return new_handle(module); }
int cuModuleGetFunction(void **function, void *module, char *name) { return new_handle(function); }

int cuFuncGetAttribute(int *value, int which, void *function) {
  enum { MAX_THREADS_PER_BLOCK = 0, NUM_REGS = 4 };
  *value = which == MAX_THREADS_PER_BLOCK ? 1024 : which == NUM_REGS ? 32 : 0;
  return 0;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
  int built_for = card.capability == 89 ? 86 : card.capability;  // torch has no sm_89 build
  *attributes = (struct cudaFuncAttributes){
      .ptxVersion = built_for,
      .binaryVersion = built_for,
      .maxThreadsPerBlock = 1024,
      .numRegs = 32,
      .maxDynamicSharedSizeBytes = card.shared_bytes,
  };
  return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *count, const void *function,
                                                          int threads, size_t shared) {
  *count = 2;
  return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count, const void *function,
                                                                   int threads, size_t shared,
                                                                   unsigned flags) {
  *count = 2;
  return 0;
}

// cuBLAS

int cublasCreate_v2(void **handle) { return new_handle(handle); }
int cublasLtCreate(void **handle) { return new_handle(handle); }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
  memset(results, 0, 96);  // one cublasLtMatmulHeuristicResult_t
  *found = 1;
  return 0;
}

// NCCL

static int collective(void) { __sync_add_and_fetch(&card.collectives, 1); return 0; }

int ncclGetVersion(int *version) { *version = 23007; return 0; }
int ncclCommInitRank(void **communicator) { return new_handle(communicator); }
int ncclCommInitRankConfig(void **communicator) { return new_handle(communicator); }
int ncclCommGetAsyncError(void *communicator, int *error) { *error = 0; return 0; }
int ncclAllReduce(void) { return collective(); }
int ncclAllGather(void) { return collective(); }
int ncclReduceScatter(void) { return collective(); }

int ncclBcast(void *buffer, size_t count, int type) {
  enum { INT32 = 2 };
  if (type == INT32) last_broadcast = buffer;
  return collective();
}

int ncclBroadcast(void *from, void *to, size_t count, int type) { return ncclBcast(to, count, type); }
