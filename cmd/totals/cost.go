package totals

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"cotenant/cmd/fleet"
	"cotenant/cmd/text"
)

// ByType gives an amount for each type of GPU, by its name in lower case. That of "" is for all others.
type ByType map[string]float64

// ParseByType reads items of the form AMOUNT or TYPE=AMOUNT.
func ParseByType(items []string, parse func(string) (float64, error)) (ByType, error) {
	amounts := ByType{}
	for _, item := range items {
		gpuType, amount, typed := strings.Cut(item, "=")
		if !typed {
			gpuType, amount = "", item
		}
		gpuType = strings.ToLower(strings.TrimSpace(gpuType))
		if _, twice := amounts[gpuType]; twice || strings.Contains(amount, "=") {
			return nil, fmt.Errorf("%.40q: give the option once for each type of GPU, and once with no type for the rest", item)
		}
		var err error
		if amounts[gpuType], err = parse(amount); err != nil {
			return nil, err
		}
	}
	return amounts, nil
}

// For is nil if there is no amount for that type.
func (b ByType) For(gpuType fleet.Text) *float64 {
	if len(b) == 0 {
		return nil
	}
	for _, key := range []string{strings.ToLower(string(gpuType)), ""} {
		if amount, found := b[key]; found {
			return &amount
		}
	}
	return nil
}

// mismatches lists the types that have hours and no amount, and those that have an amount and no job.
func (b ByType) mismatches(types []*Totals) (lacking, unused []string) {
	lacking, unused = []string{}, []string{}
	for _, group := range types {
		if len(b) > 0 && b.For(group.Name) == nil && value(group.Held) > 0 {
			lacking = append(lacking, group.Label())
		}
	}
	for _, name := range slices.Sorted(maps.Keys(b)) {
		if name != "" && !slices.ContainsFunc(types, func(group *Totals) bool { return strings.EqualFold(string(group.Name), name) }) {
			unused = append(unused, name)
		}
	}
	return lacking, unused
}

// Cost is GPU-hours at the admin's prices.
type Cost struct {
	Held     float64  `json:"held"`
	Unused   *float64 `json:"unused"` // of the hours that were measured
	Saved    *float64 `json:"estimated_saved"`
	Freeable *float64 `json:"estimated_freeable"`
	Gained   *float64 `json:"gained_by_guests"`
}

func (c *Cost) add(a *amounts, price float64) {
	c.Held += a.held * price
	if a.isMeasured {
		add(&c.Unused, (a.measured-a.used)*price)
	}
	if a.freeable != nil {
		add(&c.Freeable, *a.freeable*price)
	}
	if a.guests != nil {
		add(&c.Gained, a.guests.Gained*price)
	}
}

// Currency is the sign or name that came with a price, if any did.
type Currency = fleet.Text

// A currency has no digit, and nothing that could be a part of a number.
var priceForm = regexp.MustCompile(`^([\pL\p{Sc}]{0,12}) ?(\d{1,9})(?:([.,])(\d{1,9}))? ?([\pL\p{Sc}]{0,12})$`)

// ParsePrices reads the price of a GPU-hour, or of one of each type: 2.5, $2.50, "2,50 EUR" or h100=4.
func ParsePrices(items []string) (prices ByType, currency Currency, err error) {
	prices, err = ParseByType(items, func(price string) (float64, error) {
		match := priceForm.FindStringSubmatch(strings.TrimSpace(price))
		if match == nil || match[1] != "" && match[5] != "" {
			return 0, fmt.Errorf("%.40q is not the price of a GPU-hour: write it as in 2.50, 2.50EUR or '$2.50', where the quotes keep the shell from taking $2", price)
		}
		if match[3] == "," && len(match[4]) == 3 && match[2] != "0" {
			return 0, fmt.Errorf("%.40q could be %[2]s%[3]s or %[2]s.%[3]s: write one of those", price, match[2], match[4])
		}
		if named := Currency(match[1] + match[5]); currency == "" {
			currency = named
		} else if named != "" && !strings.EqualFold(string(named), string(currency)) {
			return 0, fmt.Errorf("prices are in both %s and %s: use one currency", currency, named)
		}
		return strconv.ParseFloat(match[2]+"."+match[4]+"0", 64)
	})
	return prices, currency, err
}

// money prints cents only where they matter.
func (s Summary) money(amount float64) string {
	digits, sign := text.Number(max(amount, -amount)), ""
	if amount > -99.995 && amount < 99.995 {
		digits = strconv.FormatFloat(max(amount, -amount), 'f', 2, 64)
	}
	if amount <= -0.005 {
		sign = "-"
	}
	if strings.ContainsAny(string(s.Currency), "$£¥₹") {
		return sign + string(s.Currency) + digits
	}
	return strings.TrimSpace(sign + digits + " " + string(s.Currency))
}
