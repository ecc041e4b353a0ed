// The work on a stream other than kernels: copies, fills, and allocation in the stream's order.
#include <stdlib.h>
#include <string.h>

#include "driver.h"

// One end of a copy or a fill. Pageable host memory has no allocation.
typedef struct {
  Allocation *allocation;
  char *host;
} End;

typedef struct {
  Work work;
  End destination;
  End source;  // A fill has none.
  u64 size;
  u32 value;
  int value_bytes;
  char staged[];  // The source, if it was pageable.
} Transfer;

static bool is_gone(End end) { return end.allocation && end.allocation->is_gone; }

static void move_bytes(const Transfer *transfer) {
  char *destination = transfer->destination.host;
  if (transfer->source.host) {
    // Comparing first keeps a model of zeros from taking any of the host's memory.
    if (memcmp(destination, transfer->source.host, transfer->size)) {
      memmove(destination, transfer->source.host, transfer->size);
    }
    return;
  }
  memcpy(destination, &transfer->value, transfer->value_bytes);
  for (u64 done = transfer->value_bytes; done < transfer->size; done *= 2) {
    u64 left = transfer->size - done;
    memcpy(destination + done, destination, done < left ? done : left);
  }
}

static void run_transfer(Work *work, Stream *stream) {
  Transfer *transfer = (Transfer *)work;
  Card *card = stream->handle.card;
  if (!card->error && !is_gone(transfer->destination) && !is_gone(transfer->source)) {
    pthread_mutex_unlock(&driver_lock);
    move_bytes(transfer);
    pthread_mutex_lock(&driver_lock);
  }
  if (!card->error && (is_gone(transfer->destination) || is_gone(transfer->source))) {
    card->error = violation(card->index, ILLEGAL_ADDRESS,
                            "use after free: the memory of a queued %s was freed before it ran",
                            transfer->source.host ? "copy" : "fill");
  }
  drop_reference(transfer->destination.allocation);
  if (transfer->source.allocation) drop_reference(transfer->source.allocation);
}

static void queue_transfer(Stream *stream, Transfer *transfer) {
  transfer->work.run = run_transfer;
  add_reference(transfer->destination.allocation);
  if (transfer->source.allocation) add_reference(transfer->source.allocation);
  enqueue(stream, &transfer->work);
  stream->has_open_work = true;
}

static Status find_end(const Card *card, u64 address, u64 size, bool is_written, End *end) {
  Allocation *allocation = find_allocation(address);
  const char *name = is_written ? "destination" : "source";
  if (!allocation || allocation->is_freed) {
    return violation(card->index, INVALID_VALUE,
                     "the %s %#lx is in no allocation: it is freed, pageable or wild", name,
                     address);
  }
  if (size > allocation->start + allocation->size - address) {
    return violation(card->index, INVALID_VALUE,
                     "the %s is out of bounds: %lu bytes at offset %lu of an allocation of %lu",
                     name, size, address - allocation->start, allocation->size);
  }
  if (is_written && allocation->is_read_only) {
    return violation(card->index, INVALID_VALUE, "the destination %#lx is read-only", address);
  }
  *end = (End){allocation, allocation->host + (address - allocation->start)};
  return SUCCESS;
}

static Status check_reach(const Card *card, const Allocation *allocation) {
  if (kernels_can_reach(card, allocation)) return SUCCESS;
  return violation(card->index, INVALID_VALUE,
                   "a stream of card %d touches memory of card %d without peer access", card->index,
                   allocation->card->index);
}

// The driver can copy another card's memory through the host, unless that memory is a pool's.
static Status check_copy_end(const Card *card, End end) {
  bool is_pooled = end.allocation && end.allocation->kind == POOLED;
  return is_pooled ? check_reach(card, end.allocation) : SUCCESS;
}

static const char *direction(End destination, End source) {
  bool is_from_host = !source.allocation || is_on_host(source.allocation);
  if (is_on_host(destination.allocation)) return is_from_host ? "host" : "download";
  if (is_from_host) return "upload";
  return source.allocation->card == destination.allocation->card ? "device" : "peer";
}

Status queue_copy(Stream *stream, u64 to, u64 from, u64 size) {
  TRY(check_handle(stream, STREAM));
  if (size == 0) return SUCCESS;
  Card *card = stream->handle.card;
  End destination;
  End source = {0};
  bool is_pageable = from && !is_card_address(from) && !find_allocation(from);
  TRY(find_end(card, to, size, true, &destination));
  if (!is_pageable) TRY(find_end(card, from, size, false, &source));
  TRY(check_copy_end(card, destination));
  TRY(check_copy_end(card, source));

  Transfer *transfer = malloc(sizeof *transfer + (is_pageable ? size : 0));
  if (!transfer) return OUT_OF_MEMORY;
  *transfer = (Transfer){.destination = destination, .source = source, .size = size};
  // The driver has read pageable memory by the time that the call returns.
  if (is_pageable) transfer->source.host = memcpy(transfer->staged, (void *)from, size);
  queue_transfer(stream, transfer);
  const char *way = direction(destination, source);
  log_event(card->index, "copy", ",\"direction\":\"%s\",\"bytes\":%lu,\"is_pageable\":%s", way,
            size, is_pageable ? "true" : "false");
  // A copy from the host to the host is never asynchronous.
  return strcmp(way, "host") ? SUCCESS : synchronize_stream(stream);
}

Status queue_fill(Stream *stream, u64 to, u32 value, int value_bytes, u64 count) {
  TRY(check_handle(stream, STREAM));
  if (count == 0) return SUCCESS;
  Card *card = stream->handle.card;
  if (to % value_bytes) {
    return violation(card->index, INVALID_VALUE, "misaligned fill of %d-byte values at %#lx",
                     value_bytes, to);
  }
  u64 size = count * value_bytes;
  End destination;
  TRY(find_end(card, to, size, true, &destination));
  TRY(check_reach(card, destination.allocation));
  Transfer *transfer = malloc(sizeof *transfer);
  *transfer = (Transfer){
      .destination = destination, .size = size, .value = value, .value_bytes = value_bytes};
  queue_transfer(stream, transfer);
  log_event(card->index, "fill", ",\"bytes\":%lu", size);
  return SUCCESS;
}

Status allocate_in_order(Stream *stream, Pool *pool, u64 size, u64 *address) {
  TRY(check_handle(stream, STREAM));
  TRY(check_handle(pool, POOL));
  return allocate(pool->handle.card, POOLED, pool, size, address);
}

typedef struct {
  Work work;
  Allocation *allocation;
} Free;

static void run_free(Work *work, Stream *stream) { finish_free(((Free *)work)->allocation); }

// The card counts the bytes as free at once, since later work on the stream could reuse them.
Status queue_free(Stream *stream, u64 address) {
  TRY(check_handle(stream, STREAM));
  Allocation *allocation;
  TRY(begin_free(address, 1 << POOLED | 1 << DEVICE, &allocation));
  Free *work = malloc(sizeof *work);
  *work = (Free){{.run = run_free}, allocation};
  enqueue(stream, &work->work);
  return SUCCESS;
}
