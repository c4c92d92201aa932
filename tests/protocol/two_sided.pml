/* The two-sided protocol: ring_dispatch_kernel, then ring_return_kernel. A chunk is one token.
 *
 * Set with -D: RING_DEPTH, CHANNELS, and the programs of a launch: FIRST_PROGRAMS on rank 0, OTHER_PROGRAMS elsewhere.
 * WINDOW is the rounds that one launch of a return takes; with several such launches, a rank has one program.
 * A slot access and the flag behind it are one step: a later flag only holds the peer back, as the scheduler may too.
 */

#include "common.pml"

#define PAIRS (RANKS * CHANNELS)
#define PROGRAMS(rank) (rank == 0 -> FIRST_PROGRAMS : OTHER_PROGRAMS)

#define RING(owner) (((owner) * 2 + returning) * PAIRS + pair)
#define SLOT(owner, chunk) slots[RING(owner) * RING_DEPTH + (chunk) % RING_DEPTH]
byte posted[RANKS * 2 * PAIRS], credits[RANKS * 2 * PAIRS], slots[RANKS * 2 * PAIRS * RING_DEPTH];

/* Local memory: the token counts that the dispatch saves for the return. */
byte counts[RANKS * RANKS];
/* How many launches have ended on a rank, and how many programs of the current one. */
byte launches[RANKS], finished[RANKS];

#define TARGET ((rank + pair) % RANKS)
#define SOURCE ((rank + RANKS - pair % RANKS) % RANKS)
#define FIRST_TOKEN(chunk) ((chunk) * CHANNELS + pair / RANKS)
#define DONE(chunk) (step * 8 + (chunk) + 1)
#ifdef WITHOUT_SAVED_COUNTS
#define SAVED_COUNT(owner) header_tokens[AT(rank, owner)]
#else
#define SAVED_COUNT(owner) counts[AT(rank, owner)]
#endif
#define OUTGOING (returning -> SAVED_COUNT(TARGET) : tokens[rank])
#define INCOMING (returning -> tokens[rank] : header_tokens[AT(rank, SOURCE)])

#ifdef WITHOUT_CREDITS
#define HAS_CREDIT(chunk) true
#else
#define HAS_CREDIT(chunk) (credits[RING(rank)] >= DONE(chunk) - RING_DEPTH)
#endif
#ifdef WITHOUT_POSTED
#define IS_POSTED(chunk) true
#else
#define IS_POSTED(chunk) (posted[RING(rank)] >= DONE(chunk))
#endif
#ifdef WITHOUT_SEND_LIMIT
/* The chunk to send would need the credit of the very round that sends it. */
#define AHEAD (chunk + RING_DEPTH)
#define SENDS true
#else
#define AHEAD (chunk + RING_DEPTH - 1)
#define SENDS (chunk > 0)
#endif

#define FILL(chunk) WRITE(SLOT(TARGET, chunk), DONE(chunk)); posted[RING(TARGET)] = DONE(chunk)
#define FITS (chunk < RING_DEPTH && FIRST_TOKEN(chunk) < OUTGOING)

inline post_what_fits() {
    pair = program;
    do
    :: d_step { pair < PAIRS && FITS -> FILL(chunk); chunk++ }
    :: d_step { pair < PAIRS && !FITS -> chunk = 0; pair = pair + PROGRAMS(rank) }
    :: atomic { pair >= PAIRS -> pair = program; break }
    od
}

#define IN_WINDOW (pair < PAIRS && (!returning || chunk < first_round + WINDOW))
#define MORE_WINDOWS (returning && (first_round + WINDOW) * CHANNELS < MOST_TOKENS)
#define MUST_SEND (IN_WINDOW && !sent && SENDS && FIRST_TOKEN(AHEAD) < OUTGOING)
#define MUST_RECEIVE (IN_WINDOW && !MUST_SEND && FIRST_TOKEN(chunk) < INCOMING)

/* A round sends a chunk, if there is one, and then receives one, if there is one. */
inline move_the_rest() {
    do
    :: d_step { MUST_SEND && HAS_CREDIT(AHEAD) -> FILL(AHEAD); sent = true }
    :: d_step { MUST_RECEIVE && IS_POSTED(chunk) ->
            READ(SLOT(rank, chunk), DONE(chunk));
            if :: FIRST_TOKEN(chunk + RING_DEPTH) < INCOMING -> credits[RING(SOURCE)] = DONE(chunk) :: else fi;
            sent = false;
            chunk++
        }
    :: d_step { pair < PAIRS && !MUST_SEND && !MUST_RECEIVE ->
            sent = false;
            if
            :: IN_WINDOW && FIRST_TOKEN(chunk + 1) < OUTGOING -> chunk++
            :: else -> chunk = first_round; pair = pair + PROGRAMS(rank)
            fi
        }
    :: MUST_SEND && !HAS_CREDIT(AHEAD) && ENDS(false, TARGET) -> FAIL
    :: MUST_RECEIVE && !IS_POSTED(chunk) && ENDS(false, SOURCE) -> FAIL
    :: TIME_OUT(!(MUST_SEND && !HAS_CREDIT(AHEAD) || MUST_RECEIVE && !IS_POSTED(chunk)))
    :: d_step { pair >= PAIRS && MORE_WINDOWS -> first_round = first_round + WINDOW; chunk = first_round; pair = 0 }
    :: atomic { pair >= PAIRS && !MORE_WINDOWS -> pair = 0; chunk = 0; first_round = 0; break }
    od;
    skip
}

/* A flag's leftover becomes the highest that its step could have left. That is the worst case for later steps, and
 * it keeps states from differing by their history. */
#define ROUND_UP(flag) flag = (flag < DONE(6) -> DONE(6) : flag)

/* Runs when a launch's last program ends. Until then the dispatch may read the headers at any time. */
inline end_launch() {
    for (i : 0 .. RANKS - 1) {
        if
        :: returning -> counts[AT(rank, i)] = 0
        :: else ->
            READ(header_step[AT(rank, i)], step);
            counts[AT(rank, i)] = header_tokens[AT(rank, i)];
#ifndef WITHOUT_SAVED_COUNTS
            header_tokens[AT(rank, i)] = 0
#endif
        fi
    };
    for (pair : 0 .. PAIRS - 1) { ROUND_UP(posted[RING(rank)]); ROUND_UP(credits[RING(rank)]) };
    pair = 0;
    if :: returning -> tokens[rank] = 0 :: else fi;
    finished[rank] = 0;
    launches[rank]++
}

#define CHECK_HEADER(peer) CHECK(header_step[AT(rank, peer)], step)
#define LAUNCH (2 * (step - 1) + returning)
byte started[RANKS];

proctype worker(byte rank, program) {
    byte step = 1, pair, chunk, first_round, todo;
    bit returning, sent;
    do
    :: step <= ROUNDS ->
        /* Program 0 stands in for the host, which makes each call when the launch before it has ended. */
        if
        :: program == 0 && launches[rank] == LAUNCH ->
            MAY_REFUSE;
            atomic { if :: returning :: else -> CHOOSE_TOKENS fi; started[rank]++ };
            if
            :: returning -> RAISE_ON_ALL_RANKS(RAISE_READY)
            :: else -> FOR_ALL_RANKS(POST_HEADER); RAISE_ON_ALL_RANKS(RAISE_ARRIVED)
            fi
        :: program != 0 && started[rank] > LAUNCH
        :: started[rank] <= LAUNCH && farewell[rank] -> goto halted
        fi;
        post_what_fits();
        if
        :: returning -> WAIT_FOR_ALL_RANKS(READY)
        :: else ->
            WAIT_FOR_ALL_RANKS(ARRIVED);
            FOR_ALL_RANKS(CHECK_HEADER)
        fi;
        move_the_rest();
        d_step {
            finished[rank]++;
            if :: finished[rank] == PROGRAMS(rank) -> end_launch() :: else fi;
            step = step + returning;
            returning = !returning;
            if :: launches[rank] == 2 * ROUNDS -> farewell[rank] = true :: else fi
        }
    :: else -> break
    od;
    goto halted;
failed:
    farewell[rank] = true;
halted:
    ended++
}

init {
    byte n, program;
    atomic {
        for (n : 0 .. RANKS - 1) {
            for (program : 0 .. PROGRAMS(n) - 1) { run worker(n, program) }
        }
    };
    /* In the end, every chunk that was written must have been read. */
    ended == FIRST_PROGRAMS + (RANKS - 1) * OTHER_PROGRAMS;
    d_step {
        for (i : 0 .. RANKS * 2 * PAIRS * RING_DEPTH - 1) { assert(faulted || slots[i] == EMPTY) };
        skip
    }
}
