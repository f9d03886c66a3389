/* A stub with the parts of libibverbs that NCCL needs to connect. It lists the adapters in /sys, and moves no data.
 *
 * Each connection is printed as "CONNECTED node adapter node adapter", with the adapters' uverbs numbers.
 * The structures name only the fields that are used, at the offsets that <infiniband/verbs.h> gives them.
 */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_ADAPTERS = 32, DOWN = 1, ACTIVE = 4, MTU_4096 = 5, INFINIBAND = 1, ETHERNET = 2, SETS_PEER = 1 << 20 };

struct device { char before[24], name[64], after[576]; int number; };
struct context { struct device *device; void *operations[32]; char after[512]; };
struct resource { struct context *context; char after[256]; }; /* an ibv_pd, ibv_cq or ibv_mr */
struct queue_pair { struct context *context; char before[44]; uint32_t number; char after[256]; };
struct queue_pair_attr { char before[28]; uint32_t peer; };
struct device_attr { char before[72]; uint64_t card; char between[28]; int max_qp; char more[115]; uint8_t ports; };
struct port_attr { int state, max_mtu, mtu, gids; char between[27]; uint8_t width, speed, physical, link_layer, flags; };

static struct device devices[MOST_ADAPTERS];

static char *read_line(char line[64], const char *pattern, const char *name, int number) {
  char path[256];
  snprintf(path, sizeof path, pattern, name, number);
  FILE *file = fopen(path, "r");
  if (!file) return NULL;
  char *found = fgets(line, 64, file);
  fclose(file);
  line[strcspn(line, "\n")] = 0;
  return found;
}

#define ATTRIBUTE(context, path, number) \
  read_line((char[64]){}, "/sys/class/infiniband/%s/" path, (context)->device->name, number)

static int get_node(void) { return atoi(getenv("SIMULATED_NODE")); }
static int return_success(void) { return 0; }

struct device **ibv_get_device_list(int *count) {
  static struct device *list[MOST_ADAPTERS + 1];
  int i = 0;
  for (; read_line(devices[i].name, "/sys/class/%s/uverbs%d/ibdev", "infiniband_verbs", i); i++) {
    devices[i].number = i;
    list[i] = &devices[i];
  }
  *count = i;
  return list;
}

const char *ibv_get_device_name(struct device *device) { return device->name; }

struct context *ibv_open_device(struct device *device) {
  struct context *context = calloc(1, sizeof *context);
  context->device = device;
  for (int i = 0; i < 32; i++) context->operations[i] = return_success;
  return context;
}

int ibv_query_device(struct context *context, struct device_attr *out) {
  out->card = strtol(ATTRIBUTE(context, "sys_image_guid", 0), NULL, 16);
  out->max_qp = 1 << 16;
  out->ports = 1;
  return 0;
}

int ibv_query_port(struct context *context, int port, struct port_attr *out) {
  static const struct { int gbit, width, speed; } rates[] = {{25, 1, 32}, {100, 2, 32}, {200, 2, 64}, {400, 2, 128}};
  int roce = !strcmp(ATTRIBUTE(context, "ports/%d/link_layer", port), "Ethernet");
  *out = (struct port_attr){atoi(ATTRIBUTE(context, "ports/%d/state", port)), MTU_4096, MTU_4096, roce ? 2 : 1};
  out->link_layer = roce ? ETHERNET : INFINIBAND;
  for (int i = 0; i < 4; i++)
    if (rates[i].gbit == atoi(ATTRIBUTE(context, "ports/%d/rate", port))) {
      out->width = rates[i].width;
      out->speed = rates[i].speed;
    }
  return 0;
}

int ibv_query_gid(struct context *context, int port, int index, uint8_t out[16]) {
  const char *text = ATTRIBUTE(context, "ports/1/gids/%d", index);
  memset(out, 0, 16);
  for (int i = 0; text && i < 8; i++) sscanf(text + 5 * i, "%2hhx%2hhx", &out[2 * i], &out[2 * i + 1]);
  return 0;
}

static struct resource *create_resource(struct context *context) {
  struct resource *resource = calloc(1, sizeof *resource);
  resource->context = context;
  return resource;
}

struct resource *ibv_alloc_pd(struct context *context) { return create_resource(context); }
struct resource *ibv_create_cq(struct context *context) { return create_resource(context); }
struct resource *ibv_reg_mr(struct resource *domain) { return create_resource(domain->context); }

/* The peer sees only a queue pair's number, so the number encodes the node and the adapter. */
struct queue_pair *ibv_create_qp(struct resource *domain) {
  struct queue_pair *queue = calloc(1, sizeof *queue);
  queue->context = domain->context;
  queue->number = (get_node() + 1) * MOST_ADAPTERS + domain->context->device->number;
  return queue;
}

int ibv_modify_qp(struct queue_pair *queue, struct queue_pair_attr *change, int mask) {
  if (mask & SETS_PEER)
    dprintf(STDOUT_FILENO, "CONNECTED %d %d %d %d\n", get_node(), queue->context->device->number,
            change->peer / MOST_ADAPTERS - 1, change->peer % MOST_ADAPTERS);
  return 0;
}

int ibv_get_async_event(void) {
  for (;;) pause();
}

#define DOES_NOTHING(name) int name(void) { return 0; }
DOES_NOTHING(ibv_ack_async_event)
DOES_NOTHING(ibv_close_device)
DOES_NOTHING(ibv_create_ah)
DOES_NOTHING(ibv_create_srq)
DOES_NOTHING(ibv_dealloc_pd)
DOES_NOTHING(ibv_dereg_mr)
DOES_NOTHING(ibv_destroy_ah)
DOES_NOTHING(ibv_destroy_cq)
DOES_NOTHING(ibv_destroy_qp)
DOES_NOTHING(ibv_destroy_srq)
DOES_NOTHING(ibv_event_type_str)
DOES_NOTHING(ibv_fork_init)
DOES_NOTHING(ibv_free_device_list)
DOES_NOTHING(ibv_query_pkey)
DOES_NOTHING(ibv_query_qp)
DOES_NOTHING(mlx5dv_is_supported)
