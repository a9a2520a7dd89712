package slurm

import (
	"strconv"
	"strings"

	"cotenant/agent/internal/policy"
	"cotenant/agent/share"
)

// markedValues reads "mode=mps limit=60%".
func markedValues(text string) map[string]string {
	values := map[string]string{}
	for _, word := range strings.Fields(text) {
		key, value, _ := strings.Cut(word, "=")
		values[key] = value
	}
	return values
}

func parseOptions(text string) *share.Options {
	values := markedValues(text)
	return &share.Options{
		Mode: values["mode"], Limit: values["limit"], Grow: values["grow"] != "", Interposer: values["interposer"],
		Guest: values["guest"], Alone: values["alone"] != "",
	}
}

// MarkedPolicy is the mode and limit that the filter found for a job.
type MarkedPolicy struct {
	policy.Terms
	Place string // partition/QOS/account, as they were at submission
}

// For is empty if the job has since moved to another partition, QOS or account.
func (m MarkedPolicy) For(partition, qos, account string) policy.Terms {
	if !strings.EqualFold(m.Place, partition+"/"+qos+"/"+account) {
		return policy.Terms{}
	}
	return m.Terms
}

func parseTerms(text string) (terms MarkedPolicy) {
	values := markedValues(text)
	terms.Place = values["in"]
	terms.Mode, _ = share.ParseMode(values["mode"])
	if limit, _ := strconv.ParseFloat(values["limit"], 64); limit > 0 && limit <= 1 {
		terms.Limit = policy.Percent(limit)
	}
	return terms
}
