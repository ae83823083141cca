package handlerhost

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
)

const (
	// Half of the slots that a host has at least by default, which leaves room for calls that functions make.
	defaultConcurrency = 8
	// The default length of a host's queue.
	maxConcurrency = 1024
)

// Map runs one handler on each input, and gives the outcomes in the same order. One failure stops no other call.
//
// At most concurrency calls are in flight: 8 if it is 0, and never more than 1,024. If the request has an ID, each
// call's is that followed by "-" and its index.
func Map[Input any](ctx context.Context, host *Host, request Request, inputs []Input, concurrency int) []*Outcome {
	call, err := host.prepare(ctx, request)
	if concurrency < 0 {
		err = invalid(fmt.Errorf("the concurrency is %d, and must not be negative", concurrency))
	}
	if concurrency <= 0 {
		concurrency = defaultConcurrency
	}
	outcomes := make([]*Outcome, len(inputs))
	var taken atomic.Int64
	var workers sync.WaitGroup
	work := func() {
		defer workers.Done()
		for index := taken.Add(1) - 1; index < int64(len(inputs)); index = taken.Add(1) - 1 {
			id := request.ID
			if id != "" {
				id = fmt.Sprintf("%s-%d", id, index)
			}
			if err != nil {
				outcomes[index] = err.clone().outcomeOf(id)
			} else {
				outcomes[index] = host.run(ctx, call, id, inputs[index])
			}
		}
	}
	for count := min(concurrency, maxConcurrency, len(inputs)); count > 0; count-- {
		workers.Add(1)
		go work()
	}
	workers.Wait()
	return outcomes
}
