package share

import "time"

// Query selects stored runs. An empty field selects all; a list selects any of its items.
type Query struct {
	JobIDs     []uint32  `json:"job_ids,omitempty"`     // raw ids
	DisplayIDs []string  `json:"display_ids,omitempty"` // 41_3 or 41+1; also matched, beside JobIDs
	ParentIDs  []uint32  `json:"parent_ids,omitempty"`  // every task of an array, or part of a heterogeneous job; likewise
	Users      []string  `json:"users,omitempty"`
	Accounts   []string  `json:"accounts,omitempty"`
	Since      time.Time `json:"since,omitzero"` // still running at or after this
	Until      time.Time `json:"until,omitzero"` // started before this
	// EndedBefore leaves out the runs that ended later, but not those that go on. With Since, it spares reading the later years.
	EndedBefore time.Time `json:"ended_before,omitzero"`

	// Brief leaves out timelines, histograms, the text of notes, commands and reasons, for queries over many runs.
	Brief bool `json:"brief,omitempty"`
	// Packed lets the agent send brief runs as it stores them, which costs far less than JSON.
	Packed bool `json:"packed,omitempty"`
	// After is the Next of the previous page.
	After int64 `json:"after,omitempty"`
}

// Page is a part of a query's result, oldest run first.
type Page struct {
	Runs []Run `json:"runs"`
	Next int64 `json:"next,omitempty"` // 0 on the last page

	// Packed holds the runs instead, end to end in the form of db/packed. It follows the reply's line of JSON.
	Packed      []byte `json:"-"`
	PackedBytes int    `json:"packed_bytes,omitempty"`
}
