// libcuda.so's calls for graphs. Where cuda.h has two versions of a call, both are here.
#include <string.h>

#include "cuda.h"

// CUDA_KERNEL_NODE_PARAMS. Its first version ends before `library_kernel`.
typedef struct {
  Function *function;
  u32 grid[3];
  u32 block[3];
  u32 shared_bytes;
  void **params;
  void **extra;
  void *library_kernel;
  Card *context;
} KernelParams;

typedef struct {
  size_t x_bytes, y, z, level;
  int memory_type;
  u64 host, device;
  void *array, *reserved;
  size_t pitch, height;
} CopyEnd;

// CUDA_MEMCPY3D
typedef struct {
  CopyEnd source, destination;
  size_t width_bytes, height, depth;
} CopyParams;

// CUDA_MEMSET_NODE_PARAMS
typedef struct {
  u64 destination;
  size_t pitch;
  u32 value, value_bytes;
  size_t width, height;
} FillParams;

API Status cuGraphCreate(Graph **graph, unsigned flags) {
  NEEDS_CONTEXT;
  if (flags) return INVALID_VALUE;
  *graph = create_handle(GRAPH, card, sizeof(Graph));
  return SUCCESS;
}

API Status cuGraphDestroy(Graph *graph) {
  NEEDS_INIT;
  return destroy_handle(graph, GRAPH);
}

// Nodes

API Status cuGraphAddEmptyNode(Node **node, Graph *graph, Node **parents, size_t num_parents) {
  NEEDS_INIT;
  // IREE makes one from two barriers in a row. What follows it then waits for nothing.
  if (!num_parents) return violation(-1, INVALID_VALUE, "an empty node has no dependencies");
  return add_node(graph, (Node){.type = EMPTY_NODE}, parents, num_parents, node);
}

API Status cuGraphAddKernelNode(Node **node, Graph *graph, Node **parents, size_t num_parents,
                                const KernelParams *given) {
  NEEDS_CONTEXT;
  Node described = {.type = KERNEL_NODE, .function = given->function};
  Launch *launch = &described.launch;
  memcpy(launch->grid, given->grid, sizeof launch->grid);
  memcpy(launch->block, given->block, sizeof launch->block);
  launch->dynamic_shared_bytes = given->shared_bytes;
  TRY(check_arguments(given->function, launch, given->params));
  copy_params(given->function->kernel, given->params, launch);
  return add_node(graph, described, parents, num_parents, node);
}

API Status cuGraphAddKernelNode_v2(Node **node, Graph *graph, Node **parents, size_t num_parents,
                                   const KernelParams *given) {
  return cuGraphAddKernelNode(node, graph, parents, num_parents, given);
}

static Status check_one_row(const Card *card, bool is_one_row) {
  if (is_one_row) return SUCCESS;
  return violation(card->index, NOT_SUPPORTED,
                   "the emulator's copy and fill nodes take one row of linear memory, not empty");
}

enum { HOST_MEMORY = 1 };

static bool is_linear(CopyEnd end) { return !end.y && !end.z && !end.array; }

static u64 address_of(CopyEnd end) {
  return (end.memory_type == HOST_MEMORY ? end.host : end.device) + end.x_bytes;
}

API Status cuGraphAddMemcpyNode(Node **node, Graph *graph, Node **parents, size_t num_parents,
                                const CopyParams *copy, Card *context) {
  NEEDS_CONTEXT;
  TRY(check_one_row(card, copy->width_bytes && copy->height == 1 && copy->depth == 1 &&
                              is_linear(copy->source) && is_linear(copy->destination)));
  Node described = {.type = COPY_NODE,
                    .destination = address_of(copy->destination),
                    .source = address_of(copy->source),
                    .count = copy->width_bytes};
  return add_node(graph, described, parents, num_parents, node);
}

API Status cuGraphAddMemsetNode(Node **node, Graph *graph, Node **parents, size_t num_parents,
                                const FillParams *fill, Card *context) {
  NEEDS_CONTEXT;
  TRY(check_one_row(card, fill->width && fill->height == 1));
  if (fill->value_bytes != 1 && fill->value_bytes != 2 && fill->value_bytes != 4) {
    return violation(card->index, INVALID_VALUE, "a fill has values of %u bytes",
                     fill->value_bytes);
  }
  Node described = {.type = FILL_NODE,
                    .destination = fill->destination,
                    .count = fill->width,
                    .value = fill->value,
                    .value_bytes = fill->value_bytes};
  return add_node(graph, described, parents, num_parents, node);
}

// With no array, this gives the count. Entries beyond the count are null.
API Status cuGraphGetNodes(Graph *graph, Node **nodes, size_t *count) {
  NEEDS_INIT;
  TRY(check_handle(graph, GRAPH));
  for (size_t i = 0; nodes && i < *count; i++) {
    nodes[i] = i < graph->nodes.length ? graph->nodes.items[i] : NULL;
  }
  if (!nodes || *count > graph->nodes.length) *count = graph->nodes.length;
  return SUCCESS;
}

API Status cuGraphNodeGetType(Node *node, int *type) {
  NEEDS_INIT;
  TRY(check_node(node));
  *type = node->type;
  return SUCCESS;
}

API Status cuGraphKernelNodeGetParams_v2(Node *node, KernelParams *params) {
  NEEDS_INIT;
  TRY(check_node(node));
  Card *card = node->graph->handle.card;
  if (node->type != KERNEL_NODE) {
    return violation(card->index, INVALID_VALUE, "node %u is no kernel", node->index);
  }
  *params = (KernelParams){.function = node->function,
                           .shared_bytes = node->launch.dynamic_shared_bytes,
                           .params = node->params,
                           .context = card};
  memcpy(params->grid, node->launch.grid, sizeof params->grid);
  memcpy(params->block, node->launch.block, sizeof params->block);
  return SUCCESS;
}

// Edges

API Status cuGraphGetEdges_v2(Graph *graph, Node **from, Node **to, EdgeData *data, size_t *count) {
  NEEDS_INIT;
  TRY(check_handle(graph, GRAPH));
  if (from && !*count) return INVALID_VALUE;
  for (size_t i = 0; from && i < *count; i++) {
    Edge edge = i < graph->edges.length ? graph->edges.items[i] : (Edge){0};
    if (!data && !is_plain_edge(edge.data)) return LOSSY_QUERY;
    from[i] = edge.from;
    to[i] = edge.to;
    if (data) data[i] = edge.data;
  }
  if (!from || *count > graph->edges.length) *count = graph->edges.length;
  return SUCCESS;
}

API Status cuGraphAddDependencies_v2(Graph *graph, Node **from, Node **to, const EdgeData *data,
                                     size_t count) {
  NEEDS_INIT;
  for (size_t i = 0; i < count; i++) {
    TRY(add_edge(graph, (Edge){from[i], to[i], data ? data[i] : (EdgeData){0}}));
  }
  return SUCCESS;
}

API Status cuGraphRemoveDependencies_v2(Graph *graph, Node **from, Node **to, const EdgeData *data,
                                        size_t count) {
  NEEDS_INIT;
  for (size_t i = 0; i < count; i++) {
    TRY(remove_edge(graph, (Edge){from[i], to[i], data ? data[i] : (EdgeData){0}}));
  }
  return SUCCESS;
}

API Status cuGraphGetEdges(Graph *graph, Node **from, Node **to, size_t *count) {
  return cuGraphGetEdges_v2(graph, from, to, NULL, count);
}

API Status cuGraphAddDependencies(Graph *graph, Node **from, Node **to, size_t count) {
  return cuGraphAddDependencies_v2(graph, from, to, NULL, count);
}

API Status cuGraphRemoveDependencies(Graph *graph, Node **from, Node **to, size_t count) {
  return cuGraphRemoveDependencies_v2(graph, from, to, NULL, count);
}

// Executable graphs

API Status cuGraphInstantiate_v2(GraphExec **exec, Graph *graph, Node **error_node, char *log,
                                 size_t log_bytes) {
  NEEDS_CONTEXT;
  return instantiate_graph(graph, exec);
}

API Status cuGraphInstantiateWithFlags(GraphExec **exec, Graph *graph, u64 flags) {
  NEEDS_CONTEXT;
  if (flags) return violation(card->index, NOT_SUPPORTED, "unknown graph flags %#lx", flags);
  return instantiate_graph(graph, exec);
}

API Status cuGraphExecDestroy(GraphExec *exec) {
  NEEDS_INIT;
  return destroy_graph_exec(exec);
}

API Status cuGraphLaunch(GraphExec *exec, Stream *stream) {
  NEEDS_CONTEXT;
  return launch_graph(exec, stream);
}
