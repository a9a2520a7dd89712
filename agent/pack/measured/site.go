package measured

import (
	"fmt"
	"path/filepath"
	"sort"
	"strings"

	"cotenant/agent/pack/table"
)

// Arrival is one job of a cluster's log. Its times are in seconds.
type Arrival struct {
	Submit, Seconds float64
	GPUs            int
}

// ReadArrivals reads one cluster of Gu et al., "ElasticFlow", ASPLOS 2023. It leaves out jobs with no GPU or no length.
func ReadArrivals(path string) ([]Arrival, error) {
	const mostGPUs = 4096
	t, err := table.Open(path, "submission_time", "duration", "num_gpu")
	if err != nil {
		return nil, err
	}
	var arrivals []Arrival
	for _, row := range t.Rows {
		job := Arrival{row.Number("submission_time", 0, 10*huge), row.Number("duration", 0, huge), row.Int("num_gpu", 0, mostGPUs)}
		if job.Seconds > 0 && job.GPUs > 0 {
			arrivals = append(arrivals, job)
		}
	}
	if t.Err() == nil && len(arrivals) == 0 {
		return nil, fmt.Errorf("%s has no job with a duration and a GPU", t.Name)
	}
	return arrivals, t.Err()
}

// Distribution is a cumulative one, of values from 0 to 1. Both lists rise.
type Distribution struct{ Values, Cumulative []float64 }

// ReadDistribution reads one curve of cdfs.csv, from Hu et al., NSDI 2024.
func ReadDistribution(dir, cluster, metric string) (d Distribution, err error) {
	const name = "cdfs.csv"
	err = eachRow(dir, name, func(row table.Row) {
		if strings.EqualFold(row.Text("cluster"), cluster) && strings.EqualFold(row.Text("metric"), metric) {
			d.Values = append(d.Values, min(row.Number("value_pct", 0, huge)/100, 1))
			d.Cumulative = append(d.Cumulative, row.Number("cdf_pct", 0, 100)/100)
		}
	})
	if err == nil && len(d.Values) == 0 {
		err = fmt.Errorf("%s has no rows of %s for %s", filepath.Join(dir, name), metric, cluster)
	}
	sort.Float64s(d.Values)
	sort.Float64s(d.Cumulative)
	return d, err
}

// Above is the value at a quantile, from 0 to 1, of the values above least.
func (d Distribution) Above(least, quantile float64) float64 {
	last := len(d.Values) - 1
	first := sort.Search(last, func(i int) bool { return d.Values[i] > least })
	wanted := d.Cumulative[first] + quantile*(d.Cumulative[last]-d.Cumulative[first])
	return d.Values[min(max(sort.SearchFloat64s(d.Cumulative, wanted), first), last)]
}
