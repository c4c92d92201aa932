/* The one-sided protocol: dispatch_kernel, the experts, and combine_kernel with PULL.
 *
 * Set SENDERS, the sending programs of a launch, with -D. Every token goes to every rank: a narrower route only
 * leaves out accesses.
 */

#include "common.pml"

#define ROW(owner, source, token) (AT(owner, source) * MOST_TOKENS + (token))
byte inbox[RANKS * RANKS * MOST_TOKENS], outbox[RANKS * RANKS * MOST_TOKENS];

byte launched[RANKS], arrivals[RANKS], running[RANKS];
bool voided[RANKS];

#define STORE_ROWS(peer) \
    i = program; \
    do \
    :: i < tokens[rank] -> WRITE(inbox[ROW(peer, rank, i)], step); i = i + SENDERS \
    :: else -> break \
    od; \
    if :: program == SENDERS - 1 -> POST_HEADER(peer) :: else fi

/* The inbox is read, and the outbox written, until the rank calls finalize. */
#define RUN_EXPERTS(peer) \
    READ(header_step[AT(rank, peer)], step); \
    for (i : 0 .. header_tokens[AT(rank, peer)] - 1) { \
        READ(inbox[ROW(rank, peer, i)], step); \
        WRITE(outbox[ROW(rank, peer, i)], step) \
    }; \
    header_tokens[AT(rank, peer)] = 0

/* A wrong sum may be read, but it must not become the output. */
#define PULL_SUMS(peer) \
    for (i : 0 .. tokens[rank] - 1) { \
        wrong = wrong || outbox[ROW(peer, rank, i)] != step; \
        outbox[ROW(peer, rank, i)] = EMPTY \
    }; \
    skip

#define JUNK 255
#define VOID(peer) voided[peer] = true
#define SPOIL(peer) for (i : 0 .. MOST_TOKENS - 1) { outbox[ROW(rank, peer, i)] = JUNK }; skip
#define LAUNCH(next) CHOOSE_TOKENS; launched[rank] = next; running[rank] = SENDERS

/* The send half. It runs beside the wait half, as in a fused launch. */
proctype sender(byte rank, program) {
    byte step, todo;
    bool is_last;
end:
    do
    :: d_step { launched[rank] > step -> step++ };
        FOR_ALL_RANKS(STORE_ROWS);
        d_step {
#ifdef WITHOUT_ARRIVAL_COUNT
            is_last = (program == SENDERS - 1)
#else
            is_last = (arrivals[rank] == SENDERS - 1);
            arrivals[rank]++
#endif
        };
        if
        :: is_last -> RAISE_ON_ALL_RANKS(RAISE_ARRIVED); d_step { arrivals[rank] = 0; is_last = false; running[rank]-- }
        :: else -> running[rank]--
        fi
    od
}

/* One rank's stream: each launch starts when the one before it has ended. */
proctype stream(byte rank) {
    byte step, todo;
    bool wrong;
    do
    :: step < ROUNDS ->
        MAY_REFUSE;
        atomic { step++; if :: launched[rank] < step -> LAUNCH(step) :: else fi };
        WAIT_FOR_ALL_RANKS(ARRIVED);
        running[rank] == 0;
        FOR_ALL_RANKS(RUN_EXPERTS);
        MAY_REFUSE;
        RAISE_ON_ALL_RANKS(RAISE_READY);
        WAIT_FOR_ALL_RANKS(READY);
#ifdef WITHOUT_STREAM_ORDER
        /* The lane's next step comes on another stream, which doesn't wait for this one. */
        if :: step < ROUNDS -> atomic { LAUNCH(step + 1) } :: else fi;
#endif
        FOR_ALL_RANKS(PULL_SUMS);
        atomic {
            if
            :: voided[rank] -> wrong = false; FAIL
            :: else -> CHECK(wrong, false)
            fi;
            if :: launched[rank] == step -> tokens[rank] = 0 :: else fi
        }
    :: else -> break
    od;
    farewell[rank] = true;
    goto halted;
failed:
#ifndef WITHOUT_VOIDING
    RAISE_ON_ALL_RANKS(VOID);
#endif
    farewell[rank] = true;
    /* The host may not have noticed, so the experts of this step and of later ones still run. */
    FOR_ALL_RANKS(SPOIL);
halted:
    ended++
}

init {
    byte n;
    atomic {
        for (n : 0 .. RANKS - 1) { run stream(n) };
        for (n : 0 .. RANKS * SENDERS - 1) { run sender(n / SENDERS, n % SENDERS) }
    };
    /* In the end, every row that was written must have been read. */
    ended == RANKS;
    d_step {
        for (i : 0 .. RANKS * RANKS * MOST_TOKENS - 1) { assert(faulted || inbox[i] + outbox[i] == EMPTY) };
        skip
    }
}
