/* A small step in one launch, whose programs draw numbered items: small_layer_kernel. Any later step may be larger.
 *
 * A rank has one slot, and one token or none, which goes to both ranks. Rank 0 launches FIRST_PROGRAMS, and rank 1
 * OTHER_PROGRAMS. With BAD_IDS, a sender may report a fault and send all the same. With REPLAYS, a rank goes on
 * launching after a fault, as a graph does. The order of a sender's stores, and data that looks empty, are left to
 * small_steps.pml.
 */

#include "common.pml"

#define PROGRAMS (rank == 0 -> FIRST_PROGRAMS : OTHER_PROGRAMS)
#define BOTH(HOLDS) (HOLDS(0) && HOLDS(1))
#define HAS_BIT(rows, peer) (((rows) >> (peer)) & 1)
#define JUNK 255

/* Peer memory. A record stands for the header too. */
#define RECORD(which, owner, peer) record[(which) * RANKS * RANKS + AT(owner, peer)]
#define NO_ROW 1
#define ROW_COMES 2
byte started[RANKS * RANKS], record[2 * RANKS * RANKS], value[RANKS * RANKS], inbox[RANKS * RANKS], sum[RANKS * RANKS];

/* Local memory. `live` and `listed` have a bit for each row, and come from different unpackers. */
byte sending_step[RANKS] = 1, live[RANKS], listed[RANKS], intermediate[RANKS], result[RANKS];
bool copy[RANKS], is_halted[RANKS];
#define step sending_step[rank]

/* The counters. */
byte drawn[RANKS], unpacked[RANKS], row_tiles[RANKS], takers_ended[RANKS];
byte slot_ready[RANKS], verdict[RANKS], informed[RANKS];
#define FAULTED 1
#define HEALTHY 2

/* A crowded GPU starts a program only when the one before has left. */
byte unstarted[RANKS], running[RANKS];
bool is_crowded[RANKS];

/* The first item of each kind. From DOWN on, a program goes by its own reading of the counts. */
#define WATCH (1 + tokens[rank])
#define GROUP (WATCH + 1)
#define TAKE (GROUP + 1)
#define UP (TAKE + RANKS)
#define DOWN (UP + tiles)
#define RAISE (DOWN + tiles)
#define PUSH (RAISE + 1)
#define WATCH_READY (PUSH + 1)
#define ADD (WATCH_READY + 1)
#define SPARE (ADD + tokens[rank])

/* An item's end and the next draw are one step, since a program that has drawn may still stall for any time. */
#define DRAW number = drawn[rank]; drawn[rank]++
#define EACH(ACCESS) ACCESS(0); ACCESS(1)

/* A rank's own farewell is also its FAULT word. */
#define REPORT assert(faulted); farewell[rank] = true
#ifdef TIMEOUTS
#define MAY_TIME_OUT(raised) :: !faulted && !(raised) -> faulted = true; timed_out = true; REPORT
#else
#define MAY_TIME_OUT(raised)
#endif
#define WAIT(is_healthy, RAISED, THEN) \
    if \
    :: !(is_healthy) \
    :: is_healthy && ALL(RAISED) && !HEARD_OF_TIMEOUT -> THEN \
    :: is_healthy && ALL_END(RAISED) && (!ALL(RAISED) || HEARD_OF_TIMEOUT) -> REPORT \
    MAY_TIME_OUT(!(is_healthy) || ALL(RAISED)) \
    fi
/* A look is judged after it was taken, so the farewell can fail a poll whose words have come by then. */
#define POLL(is_healthy, has_come, THEN) \
    if \
    :: !(is_healthy) || farewell[rank] \
    :: is_healthy && has_come -> THEN \
    MAY_TIME_OUT(!(is_healthy) || has_come) \
    fi

#define STARTED(peer) (started[AT(rank, peer)] >= step)
#define NOTICE(peer) RECORD(copy[rank], rank, peer)
#define COMING ((NOTICE(0) == ROW_COMES) | (NOTICE(1) == ROW_COMES) << 1)
#define SEND_RECORD(peer) \
    started[AT(peer, rank)] = step; WRITE(RECORD(copy[rank], peer, rank), NO_ROW + tokens[rank])
#define EMPTY_LAST_COPY(peer) RECORD(!copy[rank], rank, peer) = EMPTY
#define SEND_VALUE(peer) WRITE(value[AT(peer, rank)], step)

#define ROW (number - TAKE)
#define HAS_ROW (NOTICE(ROW) == NO_ROW || (NOTICE(ROW) == ROW_COMES && value[AT(rank, ROW)] != EMPTY))
#define TAKE_ROW \
    if \
    :: NOTICE(ROW) == ROW_COMES -> \
        READ(value[AT(rank, ROW)], step); \
        WRITE(inbox[AT(rank, ROW)], step); \
        row_tiles[rank] = row_tiles[rank] | (1 << ROW) \
    :: else \
    fi
#define TAKERS_ENDED (takers_ended[rank] == RANKS)
#ifdef WITHOUT_TAKERS_END
#define MAY_MULTIPLY ((listed[rank] & ~row_tiles[rank]) == 0)
#else
#define MAY_MULTIPLY ((listed[rank] & ~row_tiles[rank]) == 0 || TAKERS_ENDED)
#endif
/* After a fault a tile may read anything, so long as no adder gets its result. */
#define IS_FRESH(peer) (!HAS_BIT(listed[rank], peer) || inbox[AT(rank, peer)] == step)
#define USE_UP(peer) inbox[AT(rank, peer)] = (HAS_BIT(listed[rank], peer) -> EMPTY : inbox[AT(rank, peer)])
#define GEMMS_ENDED(count) (slot_ready[rank] >= count * tiles)
#ifdef WITHOUT_FIRST_GEMM
#define INBOX_IS_FREE true
#else
#define INBOX_IS_FREE GEMMS_ENDED(1)
#endif

#ifdef WITHOUT_VERDICT
#define WENT_WELL (!farewell[rank])
#else
#define WENT_WELL (verdict[rank] == HEALTHY)
#endif
#define PUSH_SUM(peer) \
    if :: WENT_WELL && HAS_BIT(live[rank], peer) -> WRITE(sum[AT(peer, rank)], result[rank]) :: else fi
#define HAS_SUM(peer) (READY(peer) && sum[AT(rank, peer)] != EMPTY)
#define TAKE_SUM(peer) READ(sum[AT(rank, peer)], step)
#ifdef WITHOUT_INFORMED
#define ALL_ARE_INFORMED true
#else
#define ALL_ARE_INFORMED (informed[rank] == PROGRAMS + 1)
#endif

proctype program(byte rank; byte turn) {
    byte number;
    bool tiles;
end:
    atomic {
        unstarted[rank] == turn && !(is_crowded[rank] && running[rank]) ->
        is_crowded[rank] = is_crowded[rank] && turn > 1;
        unstarted[rank]--;
        running[rank]++;
        DRAW
    };
    do
    :: d_step {
        number == 0 ->
        if :: !is_halted[rank] -> EACH(SEND_RECORD) :: else fi;
        EACH(EMPTY_LAST_COPY);
        unpacked[rank]++;
        DRAW
    }
    :: atomic {
        number == 1 && tokens[rank] ->
        if :: !is_halted[rank] -> EACH(SEND_VALUE) :: else fi;
#ifdef BAD_IDS
        if :: !faulted -> faulted = true; REPORT :: true fi;
#endif
        unpacked[rank]++;
        DRAW
    }
    :: atomic {
        number == WATCH ->
        WAIT(!is_halted[rank], STARTED, live[rank] = COMING);
        unpacked[rank]++;
        DRAW
    }
    :: atomic {
        number == GROUP ->
        POLL(!is_halted[rank], BOTH(NOTICE), listed[rank] = COMING);
        unpacked[rank]++;
        DRAW
    }
    :: atomic {
        number >= TAKE && number < UP ->
        POLL(!is_halted[rank], HAS_ROW, TAKE_ROW);
        takers_ended[rank]++;
        DRAW
    }
    :: atomic { number >= UP && unpacked[rank] == TAKE -> tiles = (listed[rank] != 0); informed[rank]++; break }
    od;
    do
    :: d_step {
        number < DOWN && MAY_MULTIPLY ->
        intermediate[rank] = (BOTH(IS_FRESH) -> step : JUNK);
        EACH(USE_UP);
        slot_ready[rank]++;
        DRAW
    }
    :: d_step {
        number >= DOWN && number < RAISE && GEMMS_ENDED(1) ->
        result[rank] = intermediate[rank];
        slot_ready[rank]++;
        DRAW
    }
    :: d_step { number == RAISE && TAKERS_ENDED -> verdict[rank] = (farewell[rank] -> FAULTED : HEALTHY) };
        d_step { INBOX_IS_FREE -> if :: verdict[rank] == HEALTHY -> EACH(RAISE_READY) :: else fi; DRAW }
    :: d_step { number == PUSH && verdict[rank] && (!live[rank] || GEMMS_ENDED(2)) -> EACH(PUSH_SUM); DRAW }
    :: atomic {
        number == WATCH_READY && verdict[rank] && GEMMS_ENDED(2) ->
        informed[rank]++;
        WAIT(WENT_WELL, READY, skip);
        DRAW
    }
    :: atomic {
        number >= ADD && number < SPARE && verdict[rank] ->
        POLL(WENT_WELL, BOTH(HAS_SUM), EACH(TAKE_SUM));
        DRAW
    }
    :: atomic {
        number >= SPARE && (number != SPARE + PROGRAMS - 1 || ALL_ARE_INFORMED) ->
        if
        :: number == SPARE + PROGRAMS - 1 ->
            step++;
            copy[rank] = !copy[rank];
            is_halted[rank] = farewell[rank];
            drawn[rank] = 0; unpacked[rank] = 0; row_tiles[rank] = 0; takers_ended[rank] = 0;
            slot_ready[rank] = 0; verdict[rank] = 0; informed[rank] = 0
        :: else
        fi;
        number = 0;
        tiles = false;
        running[rank]--;
        goto end
    }
    od
}

/* Rows lie by `max_tokens`, so a larger step's may land on those of another rank's small step. */
#define STORE_ROW(peer) WRITE(inbox[AT(peer, 1 - rank)], step); started[AT(peer, rank)] = step; RAISE_ARRIVED(peer)
#define RUN_EXPERTS(peer) READ(inbox[AT(rank, peer)], step)
#define COUNTERS \
    (drawn[rank] | unpacked[rank] | row_tiles[rank] | takers_ended[rank] | \
     slot_ready[rank] | verdict[rank] | informed[rank])

/* The first rank to reach a step chooses its size for both. */
#define SMALL 1
#define LARGER 2
byte size[ROUNDS + 1];
#ifdef REPLAYS
#define GOES_ON (step <= ROUNDS)
#else
#define GOES_ON (step <= ROUNDS && !is_halted[rank])
#endif

proctype stream(byte rank) {
    do
    :: atomic {
        GOES_ON ->
        if :: !size[step] -> size[step] = SMALL :: !size[step] && step > 1 -> size[step] = LARGER :: else fi;
        MAY_REFUSE;
        if
        :: size[step] == SMALL ->
            CHOOSE_TOKENS;
            if :: PROGRAMS > 1 -> is_crowded[rank] = true :: true fi;
            unstarted[rank] = PROGRAMS;
            unstarted[rank] + running[rank] == 0;
            assert(COUNTERS == 0);
            tokens[rank] = 0; live[rank] = 0; listed[rank] = 0; intermediate[rank] = 0; result[rank] = 0
        :: else ->
            if :: !is_halted[rank] -> EACH(STORE_ROW) :: else fi;
            goto larger
        fi
    }
    :: !GOES_ON -> break
    :: false ->
larger:
        atomic { WAIT(!is_halted[rank], ARRIVED, EACH(RUN_EXPERTS); EACH(RAISE_READY)) };
        atomic { WAIT(!farewell[rank], READY, skip); is_halted[rank] = farewell[rank]; step++ }
    od;
halted:
    atomic { farewell[rank] = true; ended++ }
}

init {
    byte rank, turn;
    atomic {
        for (rank : 0 .. RANKS - 1) {
            run stream(rank);
            for (turn : 1 .. PROGRAMS) { run program(rank, turn) }
        }
    };
    ended == RANKS;
    d_step {
        for (i : 0 .. RANKS * RANKS - 1) { assert(faulted || inbox[i] + value[i] + sum[i] == EMPTY) };
        skip
    }
}
