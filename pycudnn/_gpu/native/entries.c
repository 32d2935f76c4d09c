// The hash table of the calls that Python has seen. torch/_override/entries.py adds and removes its entries.
#define _POSIX_C_SOURCE 200809L
#include "entries.h"

#include <pthread.h>
#include <sched.h>
#include <string.h>
#include <time.h>

enum { BUCKETS = 4096 };

static Entry *buckets[BUCKETS];
static Word table_clock;
static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_table(void) { pthread_mutex_lock(&table_lock); }

static void unlock_table(void) { pthread_mutex_unlock(&table_lock); }

// The threads that were using entries do not come along in a fork.
static void unlock_table_in_child(void) {
    for (int i = 0; i < BUCKETS; ++i)
        for (Entry *entry = buckets[i]; entry; entry = entry->next)
            if (entry->users) entry->users = 0;
    unlock_table();
}

__attribute__((constructor)) static void prepare_for_forks(void) {
    pthread_atfork(lock_table, unlock_table, unlock_table_in_child);
}

static Word hash_of(const Key *key) {
    Word hash = 0;
    for (Word i = 0; i < key->length; ++i) hash = (hash ^ key->words[i] ^ hash >> 32) * 0x9e3779b97f4a7c15u;
    return hash >> 32;
}

static bool is_in(const Range *range, int64_t size) {
    return size >= range->first && size <= range->last && (size - range->first) % range->step == 0;
}

int64_t index_in(const Range *range, int64_t size) { return (size - range->first) / range->step; }

int64_t y_length_for(const Span *span, int64_t x_length) {
    return span->y_lengths.first + index_in(&span->x_lengths, x_length) * span->y_lengths.step;
}

static bool covers(const Span *span, const Sizes *sizes) {
    return span->words && is_in(&span->batches, sizes->batch) && is_in(&span->x_lengths, sizes->x_length) &&
           (!sizes->y_length || sizes->y_length == y_length_for(span, sizes->x_length));
}

static bool serves(const Entry *entry, const Key *key, const Sizes *sizes) {
    return (!sizes || covers(&entry->span, sizes)) && !memcmp(&entry->key, key, (1 + key->length) * sizeof(Word));
}

static bool is_due(const Entry *entry) {
    struct timespec now;
    if (!entry->due_ns || clock_gettime(CLOCK_MONOTONIC, &now)) return false;
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec >= *entry->due_ns;
}

Entry *acquire(const Key *key, const Sizes *sizes) {
    const Word hash = hash_of(key);
    lock_table();
    Entry *entry = buckets[hash % BUCKETS];
    while (entry && (entry->hash != hash || !serves(entry, key, sizes) || is_due(entry))) entry = entry->next;
    if (entry) {
        ++entry->users;
        entry->last_use = ++table_clock;
    }
    unlock_table();
    return entry;
}

void release(Entry *entry) { --entry->users; }

EXPORT void pycudnn_keep(Entry *entry) {
    entry->hash = hash_of(&entry->key);
    lock_table();
    entry->last_use = ++table_clock;
    entry->next = buckets[entry->hash % BUCKETS];
    buckets[entry->hash % BUCKETS] = entry;
    unlock_table();
}

// Returns once no thread uses the entry, so that Python can free it and its program.
EXPORT void pycudnn_forget(Entry *entry) {
    lock_table();
    Entry **link = &buckets[entry->hash % BUCKETS];
    while (*link && *link != entry) link = &(*link)->next;
    if (*link) *link = entry->next;
    unlock_table();
    while (entry->users) sched_yield();
}
