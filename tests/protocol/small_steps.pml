/* Small steps through landings, in any order with larger one-sided ones: small_dispatch_kernel and small_return_kernel.
 *
 * A small step's stores have no fence between them, so a sender makes them in any order. A rank has one token or
 * none, and rank 0's may look like an empty landing. With MISMATCHES, one rank may take the other protocol in one step.
 */

#include "common.pml"

/* A landing is a slot, and whether its bits differ from EMPTY. A poll sees only the second. */
#define COPY(copy, owner, peer) ((copy) * RANKS * RANKS + AT(owner, peer))
byte started[RANKS * RANKS];
bool shows_header[2 * RANKS * RANKS], shows_value[RANKS * RANKS], shows_sum[RANKS * RANKS];
byte small_header[2 * RANKS * RANKS], small_tokens[2 * RANKS * RANKS], value[RANKS * RANKS], sum[RANKS * RANKS];
byte inbox[RANKS * RANKS], outbox[RANKS * RANKS];

/* Bit s says that step s is small. */
byte small_steps;
byte launched[RANKS];
bool copy[RANKS], looks_empty[RANKS], is_small[RANKS], is_returning[RANKS], sending[RANKS], voided[RANKS];

#ifdef WITHOUT_EMPTYING
#define EMPTY_OUT(shows) skip
#else
#define EMPTY_OUT(shows) shows = false
#endif
#define EMPTY_LAST_COPY(peer) EMPTY_OUT(shows_header[COPY(!copy[rank], rank, peer)])
#define EMPTY_THIS_COPY(peer) EMPTY_OUT(shows_header[COPY(copy[rank], rank, peer)])

#define RAISE_STARTED(peer) started[AT(peer, rank)] = step
#define STARTED(peer) (started[AT(rank, peer)] >= step)
#define SEND_HEADER(peer) \
    WRITE(small_header[COPY(copy[rank], peer, rank)], step); \
    small_tokens[COPY(copy[rank], peer, rank)] = tokens[rank]; \
    shows_header[COPY(copy[rank], peer, rank)] = true
#define SEND_VALUE(peer) \
    if :: tokens[rank] -> WRITE(value[AT(peer, rank)], step); shows_value[AT(peer, rank)] = !looks_empty[rank] :: else fi
#define PUSH_SUM(peer) \
    if \
    :: outbox[AT(rank, peer)] != EMPTY -> \
        WRITE(sum[AT(peer, rank)], outbox[AT(rank, peer)]); \
        outbox[AT(rank, peer)] = EMPTY; \
        shows_sum[AT(peer, rank)] = true \
    :: else \
    fi
#define STORE_ROW(peer) POST_HEADER(peer); if :: tokens[rank] -> WRITE(inbox[AT(peer, rank)], step) :: else fi

/* Three kinds of store to each rank, in any order. */
#define STORE(ACCESS, kind, peer) \
    d_step { (stores >> (kind * RANKS + peer)) & 1 -> ACCESS(peer); stores = stores ^ (1 << (kind * RANKS + peer)) }
#if RANKS == 2
#define STORES(ACCESS, kind) :: STORE(ACCESS, kind, 0) :: STORE(ACCESS, kind, 1)
#else
#define STORES(ACCESS, kind) :: STORE(ACCESS, kind, 0) :: STORE(ACCESS, kind, 1) :: STORE(ACCESS, kind, 2)
#endif
#define KINDS(count) ((1 << (count * RANKS)) - 1)

/* The send half of each launch, which runs beside the wait half. */
proctype sender(byte rank) {
    byte step;
    short stores;
end:
    do
    :: sending[rank] ->
        step = launched[rank];
        if
        :: is_returning[rank] ->
            stores = KINDS(2);
            do STORES(RAISE_READY, 0) STORES(PUSH_SUM, 1) :: stores == 0 -> break od;
#ifdef WITHOUT_SECOND_COPY
            skip;
            FOR_ALL_RANKS(EMPTY_THIS_COPY);
#endif
            skip
        :: !is_returning[rank] && is_small[rank] ->
            stores = KINDS(3);
            do STORES(RAISE_STARTED, 0) STORES(SEND_HEADER, 1) STORES(SEND_VALUE, 2) :: stores == 0 -> break od;
            skip;
            FOR_ALL_RANKS(EMPTY_LAST_COPY);
#ifndef WITHOUT_PUBLISHING
            if :: looks_empty[rank] -> stores = KINDS(1) :: else fi;
#endif
            do STORES(RAISE_ARRIVED, 0) :: stores == 0 -> break od
        :: else ->
            FOR_ALL_RANKS(STORE_ROW);
#ifdef WITHOUT_STARTED
            stores = KINDS(1);
#else
            stores = KINDS(2);
#endif
            do STORES(RAISE_ARRIVED, 0) STORES(RAISE_STARTED, 1) :: stores == 0 -> break od
        fi;
        sending[rank] = false
    od
}

#define IS_PUBLISHED(peer) (arrived[AT(rank, peer)] >= step)
#define SHOWS_HEADER(peer) shows_header[COPY(copy[rank], rank, peer)]
#define HAS_HEADER(peer) (SHOWS_HEADER(peer) || IS_PUBLISHED(peer))
#define HAS_VALUE(peer) (!small_tokens[COPY(copy[rank], rank, peer)] || shows_value[AT(rank, peer)] || IS_PUBLISHED(peer))
#define HAS_LARGER_HEADER(peer) (header_step[AT(rank, peer)] == step)
#define HAS_SUM(peer) (!tokens[rank] || shows_sum[AT(rank, peer)])
/* Only a timeout, or the farewell that this rank's own watcher leaves, ends a poll. */
#define POLL(HAS) if :: ALL(HAS) :: TIME_OUT(ALL(HAS)) fi

#define COPY_IN(peer) \
    READ(small_header[COPY(copy[rank], rank, peer)], step); \
    WRITE(header_step[AT(rank, peer)], step); \
    header_tokens[AT(rank, peer)] = small_tokens[COPY(copy[rank], rank, peer)]; \
    if \
    :: header_tokens[AT(rank, peer)] -> \
        READ(value[AT(rank, peer)], step); \
        WRITE(inbox[AT(rank, peer)], step); \
        EMPTY_OUT(shows_value[AT(rank, peer)]) \
    :: else \
    fi; \
    small_tokens[COPY(copy[rank], rank, peer)] = 0
#define RUN_EXPERTS(peer) \
    READ(header_step[AT(rank, peer)], step); \
    if :: header_tokens[AT(rank, peer)] -> READ(inbox[AT(rank, peer)], step); WRITE(outbox[AT(rank, peer)], step) :: else fi; \
    header_tokens[AT(rank, peer)] = 0
#define TAKE_SUM(peer) if :: tokens[rank] -> READ(sum[AT(rank, peer)], step); EMPTY_OUT(shows_sum[AT(rank, peer)]) :: else fi
#define PULL_SUM(peer) \
    if :: tokens[rank] -> wrong = wrong || outbox[AT(peer, rank)] != step; outbox[AT(peer, rank)] = EMPTY :: else fi
#define JUNK 255
#define VOID(peer) voided[peer] = true
#define SPOIL(peer) outbox[AT(rank, peer)] = JUNK

proctype stream(byte rank) {
    byte step, todo;
    bool wrong;
    do
    :: step < ROUNDS ->
        MAY_REFUSE;
        atomic {
            step++;
            is_small[rank] = (small_steps >> step) & 1;
#ifdef MISMATCHES
            if :: !faulted -> faulted = true; is_small[rank] = !is_small[rank] :: true fi;
#endif
#ifndef WITHOUT_SECOND_COPY
            if :: is_small[rank] -> copy[rank] = !copy[rank] :: else fi;
#endif
            CHOOSE_TOKENS;
            if :: rank == 0 && is_small[rank] && tokens[rank] -> looks_empty[rank] = true :: true fi;
            launched[rank] = step;
            is_returning[rank] = false;
            sending[rank] = true
        };
        if
        :: is_small[rank] ->
            WAIT_FOR_ALL_RANKS(STARTED);
            POLL(HAS_HEADER);
            if :: ALL(SHOWS_HEADER) :: else -> FAIL fi;
            POLL(HAS_VALUE);
            FOR_ALL_RANKS(COPY_IN)
        :: else ->
            WAIT_FOR_ALL_RANKS(ARRIVED);
            /* A small step that published its words has left no header here. */
            if :: ALL(HAS_LARGER_HEADER) :: else -> FAIL fi
        fi;
        atomic { !sending[rank] -> looks_empty[rank] = false };
        FOR_ALL_RANKS(RUN_EXPERTS);
        MAY_REFUSE;
        if
        :: is_small[rank] ->
            d_step { is_returning[rank] = true; sending[rank] = true };
            WAIT_FOR_ALL_RANKS(READY);
            POLL(HAS_SUM);
            FOR_ALL_RANKS(TAKE_SUM);
            !sending[rank]
        :: else ->
            RAISE_ON_ALL_RANKS(RAISE_READY);
            WAIT_FOR_ALL_RANKS(READY);
            FOR_ALL_RANKS(PULL_SUM);
            atomic { if :: voided[rank] -> wrong = false; FAIL :: else -> CHECK(wrong, false) fi }
        fi;
        tokens[rank] = 0
    :: else -> break
    od;
    farewell[rank] = true;
    goto halted;
failed:
    RAISE_ON_ALL_RANKS(VOID);
    farewell[rank] = true;
    !sending[rank];
    FOR_ALL_RANKS(SPOIL);
halted:
    ended++
}

init {
    byte n;
    atomic {
        for (n : 1 .. ROUNDS) { if :: small_steps = small_steps | (1 << n) :: true fi };
        for (n : 0 .. RANKS - 1) { run stream(n); run sender(n) }
    };
    ended == RANKS;
    d_step {
        for (i : 0 .. RANKS * RANKS - 1) { assert(faulted || inbox[i] + outbox[i] + value[i] + sum[i] == EMPTY) };
        skip
    }
}
