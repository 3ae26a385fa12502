# A step of several tables, in one call.
#
# Threads share out the tables. Only a table that has much of the work is divided among them.
#
# Uses: arrays, rows/row, grouping/group, core


ctypedef void (*Stage)(Change* change) noexcept nogil


cdef struct Stages:
    Stage stage
    Change** changes  # first those that one thread takes each
    Py_ssize_t n, undivided, work


cdef void stage_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef Stages* job = <Stages*>context
    job.stage(job.changes[task])


cdef void run_stage(Stages* job, Stage stage) noexcept:
    cdef PyThreadState* state = release_gil(job.work)
    cdef Py_ssize_t i
    job.stage = stage
    run(stage_task, job, job.undivided, threads_for(job.work))
    for i in range(job.undivided, job.n):
        stage(job.changes[i])
    restore_gil(state)


cdef void partition_stage(Change* change) noexcept nogil:
    partition_keys(change.write.groups)


cdef void group_stage(Change* change) noexcept nogil:
    group_keys(change.write.groups)


@cython.final
cdef class Steps:
    """The plans of a step for each of some distinct stores, which are committed together."""

    cdef Stages job
    cdef list stores, plans
    cdef readonly list locks
    cdef cnp.ndarray memory

    def __cinit__(self, list stores not None):
        self.stores, self.locks = stores, [(<Core?>store).lock for store in stores]
        self.memory = new_rows(len(stores), (), INT64)
        self.job.changes, self.job.n = <Change**>data_of(self.memory), len(stores)

    def plan(self, list gradients not None, list rules not None, list revisions not None):
        """As `Core.plan_step`, for each store.

        False, with nothing planned, if a store is no longer at the revision that its rule is for.
        """
        cdef Core store
        cdef Plan plan
        cdef Py_ssize_t i = 0, divided = 0
        cdef bint are_summed = True
        self.plans = [new_step(gradients[i], rules[i]) for i in range(self.job.n)]
        for i in range(self.job.n):
            self.job.work += self.work_of(i)
        cdef Py_ssize_t share = self.job.work // (2 * threads_for(self.job.work))
        cdef Arena memory = new_arena(min(self.job.n << 13, 1 << 20))
        acquire_all(self.locks, True)
        try:
            for i in range(self.job.n):
                if (<Core>self.stores[i]).revision != revisions[i]:
                    return False
            for i in range(self.job.n):
                store, plan = self.stores[i], self.plans[i]
                store.begin(plan, self.work_of(i) > share, memory)
                are_summed &= plan.batch.job.is_summed
                if plan.batch.job.threads > 1:
                    divided += 1
                    self.job.changes[self.job.n - divided] = &plan.change
                else:
                    self.job.changes[i - divided] = &plan.change
            self.job.undivided = self.job.n - divided
            if not are_summed:
                run_stage(&self.job, partition_stage)
            for plan in self.plans:
                plan.batch.allocate_seen()
            run_stage(&self.job, group_stage)
            for i in range(self.job.n):
                (<Core>self.stores[i]).check_update(self.plans[i])
            for i in range(self.job.n):
                (<Core>self.stores[i]).make_room(self.plans[i])
        finally:
            release_all(self.locks, True)
        return True

    cdef inline Py_ssize_t work_of(self, Py_ssize_t i) noexcept:
        cdef Py_ssize_t keys = cnp.PyArray_SIZE((<Plan>self.plans[i]).keys)
        return keys * (LINE + widened((<Core>self.stores[i]).table.row).nbytes)

    def commit(self):
        """False, with nothing done, unless every plan is current."""
        cdef Py_ssize_t i
        cdef bint are_current = True
        acquire_all(self.locks, True)
        for i in range(self.job.n):
            are_current &= (<Plan>self.plans[i]).revision == (<Core>self.stores[i]).revision
        if are_current:
            run_stage(&self.job, apply_change)
            for i in range(self.job.n):
                (<Core>self.stores[i]).note_write(self.plans[i])
        release_all(self.locks, True)
        return are_current
