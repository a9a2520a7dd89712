// The page that a job's processes share with the agent. agent/meter/layout.go mirrors it.
// Times are nanoseconds of CLOCK_MONOTONIC. Nobody ever locks the page as a whole.
//
// A job that runs across an upgrade has old and new processes on one page. So the layout only ever
// grows at its end, and zero in a newer field is a valid setting. The first release ended after 64 slots.
#ifndef PAGE_H
#define PAGE_H

#include <stdint.h>

#define PAGE_MAGIC 0x0001544e45544f43 // "COTENT" and the layout's version

enum {
	SLOTS = 4096,
	FIRST_RELEASE_SLOTS = 64,
	MASK_WORDS = SLOTS / 64, // a mask has a bit for each slot
	CARDS = 16,
	BUCKETS = 24,
	HINT_BYTES = 256,
	UUID_BYTES = 96,
	STALE_NS = 100000000, // a process that has not sampled for this long is stopped or dead
};

enum {
	GATE_HOLD = 1, // launches wait
	GATE_PACE = 2, // only about half a quota of work may be queued
	GATE_RING = 4, // others wait for this job: touch the file on falling idle
	GATE_CALL = 8, // this job goes first: touch the file on starting a burst
};

enum { DYING = 1, ACKNOWLEDGED = 2 };

#define CAN_LEND (UINT64_C(1) << 62) // in idle_cards: the process has this release's interposer, or a later one

typedef _Atomic uint64_t word;

// A process owns slot i while it holds a POSIX lock on byte i of the file. The kernel drops
// the lock when the process ends, and gives its pid in the namespace of whoever asks.
struct slot {
	word sampled_at;
	word bytes;
	word has_context;
	word dying;
};

// The rest of a slot.
struct annex {
	word in_use;	    // 0 for a process of the first release
	word most_bytes;    // since the agent last measured the process
	word changes;	    // allocations and frees: those begun, times 2^32, plus those that are in the driver now
	word excess;	    // what the driver holds for it beyond its bytes and its context's reserve
	word turn;	    // its part of the job's turn, in thousandths: see turns.c
	word waiting_since; // for a turn
	word stuck_at;	    // when it last saw its work stand still: see stuck.c
	_Atomic uint32_t wake;	    // a futex: its turn may have come
	_Atomic uint32_t unmeasured; // a futex: it waits for the agent to measure it
};

struct masks {
	word pending; // processes with unfinished work
	word wanting; // those, and the ones that have just launched or wait to
};

// One of the GPUs of a job that is a guest, or may have one: see lending.c and reclaim.c.
struct card {
	// Written by the agent.
	unsigned char uuid[16];
	word told_at;
	word shared_until; // till then, the other side may hold memory here
	word guest_job;
	word guest_bytes;
	word guest_runs; // the job's next launch clears this, and touches the file

	// Written by the job.
	word used_at;
	word came_at;	// that launch
	word wanted_at; // it waits for the other side's memory
};

struct page {
	// Written by the agent.
	word magic;
	word memory_limit;
	word context_bytes;
	word terminate_on_signal;
	_Atomic uint32_t gate; // a futex; void after lease_until
	uint32_t padding;
	word lease_until;
	word quota_ns;
	word behind_permille; // of recent pending time
	word behind_ns;
	word held_ns;
	char hint[HINT_BYTES];

	// Written by the job.
	word attached;
	word sampled_at;
	struct masks masks;
	word pending_ns; // time with any process pending
	word context_ns; // the same, summed over processes
	word launches;
	word bursts_ended;
	word merged_ns; // the latest run of bursts with only short gaps
	word memory_generation;
	word memory_peak;
	word refusals;
	word largest_refused;
	word bursts[BUCKETS];
	word gaps[BUCKETS];
	struct slot slots[SLOTS];

	// Written by the agent.
	word measures_on_request; // reading the file asks it to
	word overdraft;		  // past its limit by more than this, the job's launches fail; 0 is never
	word overdrawn;
	word thread_permille; // under MPS, the job's cap on threads; 0 is none
	word rest_ns;	      // with GATE_PACE, the pause for each launch
	word lost_ns;
	char gpu_uuid[UUID_BYTES];

	// Written by the job.
	word slots_used; // one more than the highest that was ever claimed
	word coupled_until;
	word admitted_freely_at; // by job_clock, like the next two
	word peer_admitted_at;
	word suspected_at;
	word longest_ns;
	word rest_until;
	struct masks more_masks[MASK_WORDS - 1];
	struct annex annexes[SLOTS];

	// Written by the agent.
	word is_guest; // its launches wait once its lease has run out
	word headroom; // with less free memory than this, an owner's guest must go
	word card_count;
	struct card cards[CARDS];

	// Written by the job.
	word reclaim_ns; // time spent waiting for the other side's memory
	word reclaim_counted_at;
	word left_meter; // it has started a program without the interposer
	word idle_cards[SLOTS]; // for each process, a bit for each card on which it has no work and will announce any
	word stopped_processes; // were refused memory, and have failed or not allocated since
};

#endif
