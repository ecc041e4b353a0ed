// Cards, each thread's stack of contexts, and the objects that belong to a context.
#include <stdlib.h>

#include "driver.h"

enum { MAX_DEPTH = 64 };

Card cards[MAX_CARDS];
static _Thread_local Card *contexts[MAX_DEPTH];
static _Thread_local int depth;

static const char *const HANDLE_NAMES[] = {[STREAM] = "stream",
                                           [EVENT] = "event",
                                           [MODULE] = "module",
                                           [FUNCTION] = "function",
                                           [POOL] = "memory pool",
                                           [GRAPH] = "graph",
                                           [GRAPH_EXEC] = "executable graph"};

// After a kernel fault, a card can still be described and made current. A lost card cannot.
static Status error_if_lost(const Card *card) { return card->is_lost ? card->error : SUCCESS; }

Status find_card(int index, Card **card) {
  if (index < 0 || index >= settings.num_cards) return INVALID_DEVICE;
  *card = &cards[index];
  return error_if_lost(*card);
}

Status retain_context(int index, Card **context) {
  TRY(find_card(index, context));
  (*context)->num_retains++;
  return SUCCESS;
}

Status release_context(int index) {
  Card *card;
  TRY(find_card(index, &card));
  if (!card->num_retains) {
    return violation(index, INVALID_CONTEXT, "card %d's context was not retained", index);
  }
  if (--card->num_retains == 0) card->peers = 0;
  return SUCCESS;
}

Card *current_context(void) { return depth ? contexts[depth - 1] : NULL; }

static Status check_context(const Card *context) {
  if (context >= cards && context < cards + settings.num_cards) return SUCCESS;
  return violation(-1, INVALID_CONTEXT, "%p is not a context", context);
}

Status push_context(Card *context) {
  TRY(check_context(context));
  if (depth == MAX_DEPTH) {
    return violation(context->index, INVALID_VALUE, "%d contexts were pushed, not popped", depth);
  }
  contexts[depth++] = context;
  return error_if_lost(context);
}

Status set_context(Card *context) {
  if (context) TRY(check_context(context));
  if (depth) depth--;
  return context ? push_context(context) : SUCCESS;
}

Status pop_context(Card **context) {
  if (!depth) return violation(-1, INVALID_CONTEXT, "this thread has no current context");
  depth--;
  if (context) *context = contexts[depth];
  return SUCCESS;
}

static Status check_card(const Card *card) {
  TRY(card->error);
  if (card->num_retains) return SUCCESS;
  return violation(card->index, CONTEXT_IS_DESTROYED, "card %d's context has been released",
                   card->index);
}

Status usable_card(Card **card) {
  *card = current_context();
  if (!*card) return violation(-1, INVALID_CONTEXT, "this thread has no current context");
  return check_card(*card);
}

Status enable_peer_access(Card *card, Card *peer) {
  TRY(check_context(peer));
  if (peer == card) return INVALID_DEVICE;
  if (card->peers >> peer->index & 1) return PEER_ACCESS_ALREADY_ENABLED;
  card->peers |= 1 << peer->index;
  return SUCCESS;
}

void *create_handle(HandleKind kind, Card *card, size_t size) {
  Handle *handle = calloc(1, size);
  *handle = (Handle){.kind = kind, .card = card};
  card->num_alive[kind]++;
  return handle;
}

Status check_handle(const void *object, HandleKind kind) {
  const Handle *handle = object;
  // NULL, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD are 0, 1 and 2.
  if (kind == STREAM && (uintptr_t)handle <= 2) {
    return violation(-1, NOT_SUPPORTED, "the emulator has no default stream: create one");
  }
  if (!handle || handle->kind != kind) {
    return violation(-1, INVALID_HANDLE, "%p is no %s", object, HANDLE_NAMES[kind]);
  }
  if (handle->is_destroyed) {
    return violation(handle->card->index, INVALID_HANDLE, "this %s has been destroyed",
                     HANDLE_NAMES[kind]);
  }
  return check_card(handle->card);
}

Status destroy_handle(void *object, HandleKind kind) {
  TRY(check_handle(object, kind));
  Handle *handle = object;
  handle->is_destroyed = true;
  handle->card->num_alive[kind]--;
  return SUCCESS;
}

void report_leaks(void) {
  for (int i = 0; i < settings.num_cards; i++) {
    if (cards[i].error) return;  // A program cannot free what a faulted card holds.
  }
  for (int i = 0; i < settings.num_cards; i++) {
    report_leaked_memory(&cards[i]);
    for (HandleKind kind = STREAM; kind < NUM_HANDLE_KINDS; kind++) {
      int count = cards[i].num_alive[kind];
      if (count && kind != FUNCTION) {  // Functions go with their module.
        violation(i, SUCCESS, "leaked %d %s%s on card %d", count, HANDLE_NAMES[kind],
                  count > 1 ? "s" : "", i);
      }
    }
  }
}
