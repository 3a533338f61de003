"""From a dataset and its indices to batches, on whichever workers are safe

The core is the engine behind our loaders. It imports no fastai, no Pillow, and none of the feature folders beside it.
It rests on one rule:

**A batch depends only on the job, the epoch's seed, and where in the epoch its items come.**

So it doesn't matter who makes it. Loading while workers start, repeating the work of one that has died, and falling
back to threads are all one step: give the same task to someone else.

A few words come up everywhere:

- To *make* an item is to load and transform it, as `dataset[index]` does.
- A *job* is a loader's dataset, transforms and collation, without its sampler.
- A *task* is the indices of one batch, or of a part of one.
- A *strategy* is the kind of worker: fork, spawn, threads, or serial for none. A *plan* adds how many.
- A *snapshot* is the workers' copy of the job, as it was at one moment.
- A *pool* is the workers of one kind, each in a numbered *slot*. A *session* is their work on one snapshot.
- A *write* is a change to one of the job's objects, such as `dataset.size = 416`.
- *Stock* means torch or fastai without this package.

## The way of one batch

```
             MAIN PROCESS, on the user's thread                                       :  A WORKER
                                                                                      :
      1 the loader's iterator    for_torch/iterator, for_fastai/loader                :
          |  a job, and indices                                                       :
      2 TaskQueue                epoch/tasks                                          :
          |                                                                           :
 +--> 3 Planner, Executor        planning/planner, workers/executor  -- snapshot ---> :  loads the job
 |        |                                                                           :
 |    4 Check                    check/first_items                  <-- first items --:- makes them too
 |        |                                                                           :
 |    5 Prefetcher, Supervisor   epoch/prefetch, workers/supervisor  -- a task -----> :  6 Runner: job/runner
 |        |                      (through the worker's owner thread) <-- its batch ---:- workers/transport
 |        |                                                                           :
 +--- 7 Inspector, Changes       check/sampling, writes/changes                       :
 start    |                                                                           :
 again  8 assemble               epoch/tasks                                          :
          v
        for batch in loader: ...
```

1. The loader draws its order as stock would, and describes itself as a `Job`. `core/loader` starts the epoch.
2. The `TaskQueue` cuts the indices into tasks. A task stays there until its result is handed out.
3. The `Planner` picks the best strategy that nothing rules out, and that strategy's `Executor` takes a snapshot.
4. The main process makes the first items, and the `Check` has a worker make them too. No worker's batch is used
   unless they agree. Spawned workers take seconds to import torch, and the main process makes the batches meanwhile.
5. The `Prefetcher` keeps about `prefetch_factor` tasks under way for each worker, and the `Supervisor` waits for the
   oldest. Each worker has an *owner*: a thread of the main process that sends it one task and waits for the reply.
6. The worker's `Runner` seeds and makes each item, and collates. The tensors go into the worker's block of shared
   memory, and the owner copies them out.
7. Two things are looked at before a batch leaves. When the loop asks for it, `Changes` looks for writes by the loop.
   When its reply has come, the `Inspector` looks for writes by its items, and now and then makes one of them again.
8. `assemble` turns results into batches, in the sampler's order. A fastai loader then moves each to the device, and
   runs `after_batch`.

Work on a snapshot ends with a *verdict*. `Accept` means that all went well. If step 4 or 7 finds something, the tasks
under way are dropped, and the epoch starts again from step 3, at the first task that wasn't handed out: on a new
snapshot (`Recheck`), or with the next strategy (`FallBack`). The `Scheduler`, in `epoch/scheduler`, runs steps 3 to 8.

Three kinds of loader go another way. One whose items are simply in memory is read in the main process. Items that
write files are made only once, so step 4 can't compare them. And torch workers with state of their own, from an
`IterableDataset` or a `worker_init_fn`, break the rule above: they take turns as in torch, unchecked, in
`for_torch/stateful_workers`.

## When a worker dies

Its owner finds the pipe closed, at once or with the next task. The supervisor hears of that when the loop next waits
for a batch, and passes it to `workers/recovery`. That puts the worker's task back at the front of the session's
queue, and warns. The pool starts a new worker in the same slot, which is sent the job again or forked anew. By the
rule above it makes the very same batch, so nothing is lost.

If one item ends three workers, or one task six, a `WorkerError` names it, and the main process never tries it. If new
workers can't start, there are fewer, and with none the next strategy takes over. A worker with state can't be
replaced, so its death raises a `WorkerError`. Nothing guards the items that the main process makes itself: one that
crashes there ends the program, as it does with `num_workers=0`."""

# AUTOGENERATED! DO NOT EDIT! File to edit: ../../nbs/api/core/index.ipynb.

# %% auto #0
__all__ = []

# %% ../../nbs/api/core/index.ipynb #86d5d66f
# Nothing is imported here, so that a worker loads only the modules that it needs.
