// CUDA graphs. Launching one queues each node on the stream, as the matching stream call would.
//
// Of the nodes whose dependencies are met, the one that was added last goes first. So a graph that
// lacks an edge gives wrong results.
#include <string.h>

#include "driver.h"

enum { PORT_PROGRAMMATIC = 1, DEPENDENCY_PROGRAMMATIC = 1 };

static int card_of(const Graph *graph) { return graph->handle.card->index; }

Status check_node(const Node *node) {
  return node ? check_handle(node->graph, GRAPH) : violation(-1, INVALID_VALUE, "a node is null");
}

static Status check_member(const Graph *graph, const Node *node) {
  if (node && node->graph == graph) return SUCCESS;
  return violation(card_of(graph), INVALID_VALUE, "%p is no node of this graph", node);
}

static Edge *find_edge(const Graph *graph, const Node *from, const Node *to) {
  for (Edge *edge = graph->edges.items; edge < graph->edges.items + graph->edges.length; edge++) {
    if (edge->from == from && edge->to == to) return edge;
  }
  return NULL;
}

bool is_plain_edge(EdgeData data) { return !memcmp(&data, &(EdgeData){0}, sizeof data); }

static const char *edge_problem(const Graph *graph, Edge edge) {
  static const EdgeData PROGRAMMATIC = {.from_port = PORT_PROGRAMMATIC,
                                        .type = DEPENDENCY_PROGRAMMATIC};
  if (edge.from == edge.to) return "it joins a node to itself";
  if (find_edge(graph, edge.from, edge.to)) return "the graph has it already";
  if (is_plain_edge(edge.data)) return NULL;
  if (memcmp(&edge.data, &PROGRAMMATIC, sizeof edge.data)) {
    return "its data is neither zeros nor the programmatic type from the programmatic port";
  }
  if (edge.from->type != KERNEL_NODE || edge.to->type != KERNEL_NODE) {
    return "a programmatic edge joins only kernels";
  }
  if (!edge.to->function->kernel->has_grid_wait) {
    return "it is programmatic, but the later kernel has no griddepcontrol.wait";
  }
  return NULL;
}

Status add_edge(Graph *graph, Edge edge) {
  TRY(check_handle(graph, GRAPH));
  TRY(check_member(graph, edge.from));
  TRY(check_member(graph, edge.to));
  const char *problem = edge_problem(graph, edge);
  if (problem) {
    return violation(card_of(graph), INVALID_VALUE,
                     "the edge from node %u to node %u is refused: %s", edge.from->index,
                     edge.to->index, problem);
  }
  APPEND(graph->edges, edge);
  return SUCCESS;
}

Status remove_edge(Graph *graph, Edge edge) {
  TRY(check_handle(graph, GRAPH));
  Edge *found = find_edge(graph, edge.from, edge.to);
  if (!found || memcmp(&found->data, &edge.data, sizeof edge.data)) {
    return violation(card_of(graph), INVALID_VALUE, "the graph has no such edge to remove");
  }
  *found = graph->edges.items[--graph->edges.length];
  return SUCCESS;
}

Status add_node(Graph *graph, Node described, Node *const *parents, size_t num_parents,
                Node **node) {
  TRY(check_handle(graph, GRAPH));
  *node = malloc(sizeof(Node));
  **node = described;
  (*node)->graph = graph;
  (*node)->index = graph->nodes.length;
  APPEND(graph->nodes, *node);
  for (int i = 0; i < MAX_PARAMS; i++) (*node)->params[i] = &(*node)->launch.params[i];
  for (size_t i = 0; i < num_parents; i++) TRY(add_edge(graph, (Edge){parents[i], *node}));
  return SUCCESS;
}

// Puts the nodes in the order in which they will run. Returns false if there is a cycle.
static bool sort_nodes(const Graph *graph, GraphExec *exec) {
  u32 num_nodes = graph->nodes.length;
  int *num_awaited = calloc(num_nodes, sizeof(int));  // -1 once the node is placed.
  for (u32 i = 0; i < graph->edges.length; i++) num_awaited[graph->edges.items[i].to->index]++;
  for (;;) {
    int next = num_nodes - 1;
    while (next >= 0 && num_awaited[next]) next--;
    if (next < 0) break;
    num_awaited[next] = -1;
    APPEND(exec->nodes, *graph->nodes.items[next]);
    for (u32 i = 0; i < graph->edges.length; i++) {
      Edge edge = graph->edges.items[i];
      if (edge.from->index == (u32)next) num_awaited[edge.to->index]--;
    }
  }
  free(num_awaited);
  return exec->nodes.length == num_nodes;
}

// Tells each kernel which launches before it may still be running when it starts.
static Status mark_overlaps(const Graph *graph, GraphExec *exec) {
  for (u32 i = 0; i < graph->edges.length; i++) {
    Edge edge = graph->edges.items[i];
    if (is_plain_edge(edge.data)) continue;
    exec->num_programmatic_edges++;
    Node *node = exec->nodes.items;
    while (node->index != edge.from->index) node++;
    int num_between = 0;
    while ((++node)->index != edge.to->index) num_between += node->type == KERNEL_NODE;
    if (num_between >= NUM_REMEMBERED_LAUNCHES) {
      return violation(card_of(graph), NOT_SUPPORTED,
                       "the emulator cannot check a programmatic edge across %d kernels",
                       num_between);
    }
    node->launch.overlapped |= 1ull << num_between;
  }
  return SUCCESS;
}

Status instantiate_graph(Graph *graph, GraphExec **exec) {
  TRY(check_handle(graph, GRAPH));
  GraphExec built = {0};
  if (!sort_nodes(graph, &built)) {
    return violation(card_of(graph), INVALID_VALUE, "the graph has a cycle");
  }
  TRY(mark_overlaps(graph, &built));
  *exec = create_handle(GRAPH_EXEC, graph->handle.card, sizeof(GraphExec));
  built.handle = (*exec)->handle;
  **exec = built;
  return SUCCESS;
}

Status destroy_graph_exec(GraphExec *exec) {
  TRY(destroy_handle(exec, GRAPH_EXEC));
  free(exec->nodes.items);
  return SUCCESS;
}

static Status queue_node(Stream *stream, const Node *node) {
  switch (node->type) {
    case KERNEL_NODE: return queue_launch(stream, node->function, &node->launch, node->params);
    case COPY_NODE: return queue_copy(stream, node->destination, node->source, node->count);
    case FILL_NODE:
      return queue_fill(stream, node->destination, node->value, node->value_bytes, node->count);
    default: return SUCCESS;
  }
}

Status launch_graph(GraphExec *exec, Stream *stream) {
  TRY(check_handle(exec, GRAPH_EXEC));
  TRY(check_handle(stream, STREAM));
  log_event(stream->handle.card->index, "graph", ",\"nodes\":%u,\"programmatic_edges\":%u",
            exec->nodes.length, exec->num_programmatic_edges);
  for (u32 i = 0; i < exec->nodes.length; i++) TRY(queue_node(stream, &exec->nodes.items[i]));
  return SUCCESS;
}
