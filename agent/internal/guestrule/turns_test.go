package guestrule

import (
	"math/rand/v2"
	"testing"
	"time"
)

const ms = time.Millisecond

// play runs an owner that works and rests in turn beside a guest that keeps two kernels queued whenever it may.
func play(work, rest, kernel, length time.Duration) (lost, ran time.Duration, overstays bool) {
	const step = 250 * time.Microsecond
	var turns Turns
	var m Moment
	var queued time.Duration
	for m.Now = time.Second; m.Now < time.Second+length && !overstays; m.Now += step {
		busy := m.Now%(work+rest) < work
		if busy && !m.OwnersBusy {
			m.OwnersCame = m.Now
		}
		if m.OwnersBusy, m.GuestBusy = busy, queued > 0; busy {
			m.OwnersSeen = m.Now
		}
		verdict := turns.Step(m)
		for overstays = verdict.Overstays; verdict.Run && queued <= kernel; {
			queued += kernel
		}
		switch {
		case queued > 0 && busy:
			lost += step
		case queued > 0:
			ran += step
		}
		queued = max(queued-step, 0)
	}
	return lost, ran, overstays
}

func TestNoRhythmOfAnOwnerLosesMoreThanTheBudget(t *testing.T) {
	const length = 20 * time.Second
	random := rand.New(rand.NewPCG(1, 2))
	upTo := func(most int) time.Duration { return time.Duration(1+random.IntN(most)) * ms }
	for range 100 {
		work, rest, kernel := upTo(300), upTo(300), upTo(20)
		// The last overlap has yet to be paid for.
		most := time.Duration(Budget*float64(length+savings)) + 2*kernel
		if lost, _, overstays := play(work, rest, kernel, length); lost > most || overstays {
			t.Errorf("working %v and resting %v beside kernels of %v: lost %v, overstays: %t", work, rest, kernel, lost, overstays)
		}
	}
}

func TestAGuestGetsLongRestsAndNoShortOnes(t *testing.T) {
	if _, ran, _ := play(300*ms, 700*ms, 2*ms, 10*time.Second); ran < 6500*ms {
		t.Errorf("of 7 s of rest, the guest got %v", ran)
	}
	if _, ran, _ := play(30*ms, Quiet-ms, 2*ms, 10*time.Second); ran > 0 {
		t.Errorf("between an owner's steps, the guest got %v", ran)
	}
}

func TestAKernelThatNeverEndsOverstays(t *testing.T) {
	if lost, _, overstays := play(300*ms, 700*ms, time.Hour, time.Minute); !overstays || lost > Debt+100*ms {
		t.Errorf("the owner lost %v, and the guest overstays: %t", lost, overstays)
	}
}

func TestOnlyAGuestWithNextToNoTimeStarves(t *testing.T) {
	for held, want := range map[time.Duration]bool{time.Second: true, 980 * ms: true, 900 * ms: false, 0: false} {
		var hunger Hunger
		starved := false
		for range 300 {
			starved = hunger.Add(time.Second, held, time.Minute)
		}
		if starved != want {
			t.Errorf("held for %v in each second, it is starved: %t", held, starved)
		}
	}
}
