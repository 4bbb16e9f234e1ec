; The thread pool: one job at a time, shared between the calling thread and persistent workers.
;
; Each thread owns an equal range of the tasks, so that repeated calls find their data in the same cache,
; and steals from the others' ranges when its own is done. The caller therefore never waits for a worker
; that has not woken up. A caller that finds the pool busy runs its tasks alone. Workers adopt the caller's
; floating-point mode, so a result does not depend on which thread ran a task.
;
; Each counter has its own cache line. $pause is the instruction that a spinning thread repeats.

%job = type { ptr, ptr, i64, i64, ptr, i64 } ; kernel, arguments, tasks, threads, scratch, its stride

@job = internal global %job zeroinitializer, align 64
@float_mode = internal global i64 0, align 8
@next = internal global [$max_threads x [8 x i64]] zeroinitializer, align 64 ; the next task of each range
@busy = internal global i64 1, align 64     ; a caller holds the pool, or it is not in service
@open = internal global i64 0, align 64     ; workers may join the job
@epoch = internal global i64 0, align 64    ; counts jobs; idle workers watch it
@active = internal global i64 0, align 64   ; workers that may be reading the job
@sleepers = internal global i64 0, align 64
@dismissed = internal global i64 0, align 64 ; workers must end
@workers = internal global i64 0, align 64
@threads = internal global [$max_threads x ptr] zeroinitializer
@mutex = internal global [128 x i8] zeroinitializer, align 64
@wake = internal global [128 x i8] zeroinitializer, align 64

; GOMP_parallel, omp_get_thread_num and omp_get_max_threads, if an OpenMP runtime's threads are the workers
@openmp = internal global { ptr, ptr, ptr } zeroinitializer

; Two pools would each spin on the cores that the other needs.
define void @use_openmp(ptr %parallel, ptr %number, ptr %most) {
  %number.at = getelementptr ptr, ptr @openmp, i64 1
  %most.at = getelementptr ptr, ptr @openmp, i64 2
  store ptr %number, ptr %number.at
  store ptr %most, ptr %most.at
  store atomic ptr %parallel, ptr @openmp release, align 8
  ret void
}

; Called once after loading, and in the child of a fork, which inherits none of the workers.
define void @reset_pool() {
  store ptr null, ptr @openmp
  store i64 0, ptr @open
  store i64 0, ptr @dismissed
  store i64 0, ptr @active
  store i64 0, ptr @sleepers
  store i64 0, ptr @workers
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @wake, ptr null)
  store atomic i64 0, ptr @busy release, align 8
  ret void
}

; One iteration of a spin-wait. Every 64th yields, in case the awaited thread needs this core.
define internal void @relax(i64 %spins) {
  $pause
  %phase = and i64 %spins, 63
  %due = icmp eq i64 %phase, 63
  br i1 %due, label %yield, label %done
yield:
  call i32 @sched_yield()
  br label %done
done:
  ret void
}

define internal void @work(i64 %me) {
entry:
  %job = load %job, ptr @job
  %kernel = extractvalue %job %job, 0
  %arguments = extractvalue %job %job, 1
  %tasks = extractvalue %job %job, 2
  %threads = extractvalue %job %job, 3
  %scratch = extractvalue %job %job, 4
  %stride = extractvalue %job %job, 5
  %offset = mul i64 %me, %stride
  %mine = getelementptr i8, ptr %scratch, i64 %offset
  %wanted = icmp ult i64 %me, %threads
  br i1 %wanted, label %range, label %done
range:
  %owner = phi i64 [ %me, %entry ], [ %neighbour, %spent ]
  %after = add i64 %owner, 1
  %scaled = mul i64 %after, %tasks
  %end = udiv i64 %scaled, %threads
  %counter = getelementptr [8 x i64], ptr @next, i64 %owner
  br label %look
look:
  ; Reading first leaves a spent range's line shared. Otherwise every thread would take it in turn.
  %claimed = load atomic i64, ptr %counter monotonic, align 8
  %remains = icmp ult i64 %claimed, %end
  br i1 %remains, label %claim, label %spent
claim:
  %task = atomicrmw add ptr %counter, i64 1 monotonic
  %got = icmp ult i64 %task, %end
  br i1 %got, label %run, label %spent
run:
  call void %kernel(ptr %arguments, i64 %task, ptr %mine)
  br label %look
spent:
  %neighbour = urem i64 %after, %threads
  %round = icmp eq i64 %neighbour, %me
  br i1 %round, label %done, label %range
done:
  ret void
}

; Returns the epoch once it is no longer %seen. Spins until the pool has been free for about a tenth of a
; millisecond, then sleeps. Waking takes longer than most kernels, so a job's slowest task must not put it to sleep.
define internal i64 @await_job(i64 %seen) {
entry:
  br label %spin
spin:
  %spins = phi i64 [ 0, %entry ], [ %next.spin, %again ]
  %waited = phi i64 [ 0, %entry ], [ %next.waited, %again ]
  %now = load atomic i64, ptr @epoch seq_cst, align 8
  %same = icmp eq i64 %now, %seen
  br i1 %same, label %again, label %found
again:
  call void @relax(i64 %spins)
  %next.spin = add i64 %spins, 1
  %busy = load atomic i64, ptr @busy monotonic, align 8
  %is.free = icmp eq i64 %busy, 0
  %step = select i1 %is.free, i64 16, i64 1 ; a long task lets it sleep in the end
  %next.waited = add i64 %waited, %step
  %keep.spinning = icmp ult i64 %next.waited, 65536
  br i1 %keep.spinning, label %spin, label %retire
retire:
  call i32 @pthread_mutex_lock(ptr @mutex)
  atomicrmw add ptr @sleepers, i64 1 seq_cst
  br label %check
check:
  %later = load atomic i64, ptr @epoch seq_cst, align 8
  %still = icmp eq i64 %later, %seen
  br i1 %still, label %sleep, label %woken
sleep:
  call i32 @pthread_cond_wait(ptr @wake, ptr @mutex)
  br label %check
woken:
  atomicrmw sub ptr @sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr @mutex)
  ret i64 %later
found:
  ret i64 %now
}

define internal ptr @worker(ptr %number) {
entry:
  %me = ptrtoint ptr %number to i64
  br label %idle
idle:
  %seen = phi i64 [ -1, %entry ], [ %epoch, %leave ]
  %epoch = call i64 @await_job(i64 %seen)
  %dismissed = load atomic i64, ptr @dismissed seq_cst, align 8
  %stays = icmp eq i64 %dismissed, 0
  br i1 %stays, label %enter, label %end
end:
  ret ptr null
enter:
  ; A worker increments @active, then reads @open. The caller clears @open, then reads @active.
  ; So at least one of them sees the other's write.
  atomicrmw add ptr @active, i64 1 seq_cst
  %open = load atomic i64, ptr @open seq_cst, align 8
  %joined = icmp ne i64 %open, 0
  br i1 %joined, label %help, label %leave
help:
  %mode = load i64, ptr @float_mode
  call void @set_float_mode(i64 %mode)
  call void @work(i64 %me)
  br label %leave
leave:
  atomicrmw sub ptr @active, i64 1 seq_cst
  br label %idle
}

define internal void @openmp_member(ptr %unused) {
  %number.at = getelementptr ptr, ptr @openmp, i64 1
  %number = load ptr, ptr %number.at
  %me.int = call i32 %number()
  %me = zext i32 %me.int to i64
  %own.mode = call i64 @get_float_mode()
  %mode = load i64, ptr @float_mode
  call void @set_float_mode(i64 %mode)
  call void @work(i64 %me)
  call void @set_float_mode(i64 %own.mode)
  ret void
}

; The team is never smaller than OpenMP's usual one, since it would end the spare threads.
define internal void @run_in_openmp(ptr %parallel, i64 %threads) {
  %most.at = getelementptr ptr, ptr @openmp, i64 2
  %most = load ptr, ptr %most.at
  %usual = call i32 %most()
  %wanted = trunc i64 %threads to i32
  %is.more = icmp ugt i32 %wanted, %usual
  %team = select i1 %is.more, i32 %wanted, i32 %usual
  call void %parallel(ptr @openmp_member, ptr null, i32 %team, i32 0)
  ret void
}

; Starts workers until there are enough. If the system refuses one, the other threads take its range.
define internal void @hire(i64 %threads) {
entry:
  br label %count
count:
  %workers = load i64, ptr @workers
  %me = add i64 %workers, 1
  %short = icmp ult i64 %me, %threads
  br i1 %short, label %start, label %done
start:
  %number = inttoptr i64 %me to ptr
  %thread = getelementptr ptr, ptr @threads, i64 %workers
  %error = call i32 @pthread_create(ptr %thread, ptr null, ptr @worker, ptr %number)
  %started = icmp eq i32 %error, 0
  br i1 %started, label %hired, label %done
hired:
  store i64 %me, ptr @workers
  br label %count
done:
  ret void
}

; Begins an epoch, and wakes the workers that sleep.
define internal void @announce() {
entry:
  atomicrmw add ptr @epoch, i64 1 seq_cst
  %sleepers = load atomic i64, ptr @sleepers seq_cst, align 8
  %awake = icmp eq i64 %sleepers, 0
  br i1 %awake, label %done, label %rouse
rouse:
  call i32 @pthread_mutex_lock(ptr @mutex)
  call i32 @pthread_mutex_unlock(ptr @mutex)
  call i32 @pthread_cond_broadcast(ptr @wake)
  br label %done
done:
  ret void
}

define internal void @run_tasks(%job %job) {
entry:
  %kernel = extractvalue %job %job, 0
  %arguments = extractvalue %job %job, 1
  %tasks = extractvalue %job %job, 2
  %threads = extractvalue %job %job, 3
  %scratch = extractvalue %job %job, 4
  %several = icmp ugt i64 %threads, 1
  br i1 %several, label %acquire, label %alone
acquire:
  %was = atomicrmw xchg ptr @busy, i64 1 acquire
  %free = icmp eq i64 %was, 0
  br i1 %free, label %post, label %alone
alone:
  %task = phi i64 [ 0, %entry ], [ 0, %acquire ], [ %following, %one ]
  %left = icmp ult i64 %task, %tasks
  br i1 %left, label %one, label %done
one:
  call void %kernel(ptr %arguments, i64 %task, ptr %scratch)
  %following = add i64 %task, 1
  br label %alone
post:
  store %job %job, ptr @job
  %mode = call i64 @get_float_mode()
  store i64 %mode, ptr @float_mode
  br label %deal
deal:
  %owner = phi i64 [ 0, %post ], [ %after, %deal ]
  %scaled = mul i64 %owner, %tasks
  %first = udiv i64 %scaled, %threads
  %counter = getelementptr [8 x i64], ptr @next, i64 %owner
  store i64 %first, ptr %counter
  %after = add i64 %owner, 1
  %dealt = icmp eq i64 %after, %threads
  br i1 %dealt, label %choose, label %deal
choose:
  %parallel = load atomic ptr, ptr @openmp acquire, align 8
  %is.own = icmp eq ptr %parallel, null
  br i1 %is.own, label %share, label %openmp
openmp:
  call void @run_in_openmp(ptr %parallel, i64 %threads)
  br label %release
share:
  call void @hire(i64 %threads)
  store atomic i64 1, ptr @open seq_cst, align 8
  call void @announce()
  call void @work(i64 0)
  store atomic i64 0, ptr @open seq_cst, align 8
  br label %drain
drain:
  %spins = phi i64 [ 0, %share ], [ %next.spin, %wait ]
  %active = load atomic i64, ptr @active seq_cst, align 8
  %quiet = icmp eq i64 %active, 0
  br i1 %quiet, label %release, label %wait
wait:
  call void @relax(i64 %spins)
  %next.spin = add i64 %spins, 1
  br label %drain
release:
  store atomic i64 0, ptr @busy release, align 8
  br label %done
done:
  ret void
}

$pause_declaration
declare i32 @sched_yield()
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
