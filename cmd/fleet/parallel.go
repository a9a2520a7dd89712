package fleet

import (
	"cmp"
	"runtime"
	"sync"
)

// inParallel runs the tasks that produce sends on all cores, and passes their results to use in the order
// of sending. Only a few are under way at once, which bounds the memory.
func inParallel[T any](produce func(send func(task func() (T, error))) error, use func(T)) error {
	results := make(chan func() (T, error), min(runtime.GOMAXPROCS(0), 8))
	var produceErr, taskErr error
	go func() {
		defer close(results)
		produceErr = produce(func(task func() (T, error)) {
			result := sync.OnceValues(task)
			go result() //nolint:errcheck // use gets it
			results <- result
		})
	}()
	for result := range results {
		value, err := result()
		taskErr = cmp.Or(taskErr, err)
		if taskErr == nil {
			use(value)
		}
	}
	return cmp.Or(taskErr, produceErr)
}
