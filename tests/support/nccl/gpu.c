/* A stub of the CUDA and NVML functions that NCCL needs to initialize and connect.
 * GPU memory is host memory, and no kernel runs.
 *
 * A CUDA function that is missing here succeeds and does nothing. Arguments after the last one used are omitted.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK = 0, OUT_OF_MEMORY = 2, NVML_NOT_SUPPORTED = 3, NVML_NOT_FOUND = 6 };
enum { CUDA_VERSION = 12080, MAX_GPUS = 16, BUS_ID_SIZE = 16 };

static struct {
  char bus_ids[MAX_GPUS][BUS_ID_SIZE];
  int count, current, machine, capability, nvswitch, gpu_direct;
} gpus;

void set_gpus(char **bus_ids, int count, int current, int machine, int capability, int nvswitch, int gpu_direct) {
  gpus = (typeof(gpus)){{}, count, current, machine, capability, nvswitch, gpu_direct};
  for (int i = 0; i < count; i++) snprintf(gpus.bus_ids[i], BUS_ID_SIZE, "%s", bus_ids[i]);
}

int return_success(void) { return OK; }

static int store_int(int *out, int value) {
  *out = value;
  return OK;
}

static int store_long(long *out, long value) {
  *out = value;
  return OK;
}

static int zero_bytes(void *out, size_t size) {
  memset(out, 0, size);
  return OK;
}

static int copy_bytes(void *to, const void *from, size_t size) {
  memmove(to, from, size);
  return OK;
}

/* Pages use no memory until they are accessed, and NCCL accesses few of them. */
static int allocate_memory(void **out, size_t size) {
  *out = mmap(NULL, size ?: 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *out == MAP_FAILED ? OUT_OF_MEMORY : OK;
}

/* The runtime and the driver use the same attribute ids. */
static int get_attribute(int attribute_id) {
  switch (attribute_id) {
    case 75: return gpus.capability / 10;
    case 76: return gpus.capability % 10;
    case 97: return 227 << 10; /* bytes of shared memory in a block */
    case 116: return gpus.gpu_direct;
    case 132: return gpus.nvswitch; /* multicast */
    default: return 0;
  }
}

/* CUDA's runtime */

int cudaDriverGetVersion(int *out) { return store_int(out, CUDA_VERSION); }
int cudaRuntimeGetVersion(int *out) { return store_int(out, CUDA_VERSION); }
const char *cudaGetErrorString(void) { return "the GPU is a stub"; }
int cudaGetDevice(int *out) { return store_int(out, gpus.current); }
int cudaGetDeviceCount(int *out) { return store_int(out, gpus.count); }
int cudaGetDeviceProperties_v2(void *out) { return zero_bytes(out, 728); }
int cudaDeviceGetAttribute(int *out, int attribute_id) { return store_int(out, get_attribute(attribute_id)); }
int cudaDeviceGetPCIBusId(char *out, int size, int gpu) { return snprintf(out, size, "%s", gpus.bus_ids[gpu]) < 0; }
int cudaDeviceCanAccessPeer(int *out) { return store_int(out, 1); }
int cudaFuncGetAttributes(void *out) { return zero_bytes(out, 56); }
int cudaMalloc(void **out, size_t size) { return allocate_memory(out, size); }
int cudaMallocFromPoolAsync(void **out, size_t size) { return allocate_memory(out, size); }
int cudaHostAlloc(void **out, size_t size) { return allocate_memory(out, size); }
int cudaHostGetDevicePointer(void **out, void *host) { return copy_bytes(out, &host, sizeof host); }
int cudaIpcOpenMemHandle(void **out) { return allocate_memory(out, 256 << 20); } /* more than any peer's buffers */
int cudaMemcpy(void *to, void *from, size_t size) { return copy_bytes(to, from, size); }
int cudaMemcpyAsync(void *to, void *from, size_t size) { return copy_bytes(to, from, size); }
int cudaStreamIsCapturing(void *stream, int *out) { return store_int(out, 0); }
int cudaStreamGetCaptureInfo_v2(void *stream, int *out) { return store_int(out, 0); }
int cudaStreamGetCaptureInfo_v3(void *stream, int *out) { return store_int(out, 0); }

/* CUDA's driver, whose functions NCCL asks the runtime for */

int cudaGetDriverEntryPoint(const char *name, void **out, long flags, int *status) {
  *out = dlsym(dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_NOLOAD), name) ?: return_success; /* that is this library */
  return status ? store_int(status, OK) : OK;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **out, int version, long flags, int *status) {
  return cudaGetDriverEntryPoint(name, out, flags, status);
}

int cuDeviceGet(int *out, int gpu) { return store_int(out, gpu); }
int cuDeviceGetAttribute(int *out, int attribute_id) { return store_int(out, get_attribute(attribute_id)); }
int cuDeviceGetUuid(void *out) { return copy_bytes(out, (long[]){gpus.machine, gpus.current}, 16); }
int cuMemAddressReserve(void **out, size_t size) { return allocate_memory(out, size); }
int cuMemExportToShareableHandle(int *out) { return store_int(out, dup(STDERR_FILENO)); } /* any file descriptor works */
int cuMemGetAllocationGranularity(long *out) { return store_long(out, 2 << 20); }
int cuMulticastGetGranularity(long *out) { return store_long(out, 2 << 20); }

/* NVML. A GPU's handle is its index plus one, because NCCL treats zero as a null handle. */

int nvmlInit(void) { return OK; }
int nvmlInit_v2(void) { return OK; }
const char *nvmlErrorString(void) { return cudaGetErrorString(); }
int nvmlDeviceGetCount_v2(int *out) { return store_int(out, gpus.count); }
int nvmlDeviceGetHandleByIndex(int gpu, long *out) { return store_long(out, gpu + 1); }
int nvmlDeviceGetIndex(long handle, int *out) { return store_int(out, handle - 1); }
int nvmlDeviceGetCurrPcieLinkGeneration(long handle, int *out) { return store_int(out, 5); }
int nvmlDeviceGetCurrPcieLinkWidth(long handle, int *out) { return store_int(out, 16); }
int nvmlDeviceGetP2PStatus(long from, long to, int capability, int *out) { return store_int(out, OK); }
int nvmlDeviceGetNvLinkCapability(long handle, int link, int capability, int *out) { return store_int(out, gpus.nvswitch); }
int nvmlDeviceGetNvLinkState(long handle, int link, int *out) { return store_int(out, gpus.nvswitch); }
int nvmlDeviceGetNvLinkRemoteDeviceType(long handle, int link, int *out) { return store_int(out, 2); } /* a switch */

int nvmlDeviceGetHandleByPciBusId(const char *bus_id, long *out) {
  for (int gpu = 0; gpu < gpus.count; gpu++)
    if (!strcasecmp(bus_id, gpus.bus_ids[gpu])) return store_long(out, gpu + 1);
  return NVML_NOT_FOUND;
}

int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
  *major = gpus.capability / 10;
  return store_int(minor, gpus.capability % 10);
}

int nvmlDeviceGetPciInfo_v3(long handle, char *out) {
  zero_bytes(out, 52);
  return copy_bytes(out, gpus.bus_ids[handle - 1], BUS_ID_SIZE);
}

/* NCCL interprets this bus id as an NVSwitch that is not visible to the host. */
int nvmlDeviceGetNvLinkRemotePciInfo(long handle, int link, char *out) { return copy_bytes(out, "fffffff:ffff:ff", BUS_ID_SIZE); }

struct field {
  int id, scope;
  long time, latency;
  int type, status, value;
};

int nvmlDeviceGetFieldValues(long handle, int count, struct field *field) {
  enum { NVLINK_STATE = 165 };
  if (field->id != NVLINK_STATE) return NVML_NOT_SUPPORTED;
  field->status = OK;
  return store_int(&field->value, gpus.nvswitch);
}
