; How an object file for C starts and stops its thread pool.
;
; The first call starts the pool, so nothing depends on whether a linker runs constructors, or in which order.

@verdict = internal global i32 0 ; on this CPU: 0 until the first call, then 1 for unsupported or 2 for supported

; Returns whether kernels can run. A call that races with the first finds the pool busy, and runs single-threaded.
define i1 @start() nounwind {
entry:
  %known = load atomic i32, ptr @verdict monotonic, align 4
  %unknown = icmp eq i32 %known, 0
  br i1 %unknown, label %check, label %answer
answer:
  %was.supported = icmp eq i32 %known, 2
  ret i1 %was.supported
check:
  %supported = call i1 @cpu_is_supported()
  %verdict = select i1 %supported, i32 2, i32 1
  %earlier = atomicrmw xchg ptr @verdict, i32 %verdict monotonic
  %first = icmp eq i32 %earlier, 0
  br i1 %first, label %register, label %done
register:
  ; libc ties both handlers to this shared library: dlclose runs the exit handler and removes the fork handler.
  %exit.error = call i32 @atexit(ptr @stop_pool)
  %fork.error = call i32 @pthread_atfork(ptr null, ptr null, ptr @reset_pool)
  %errors = or i32 %exit.error, %fork.error
  %registered = icmp eq i32 %errors, 0
  br i1 %registered, label %open, label %done
open:
  call void @reset_pool()
  br label %done
done:
  ret i1 %supported
}

; Ends the workers before their code is unmapped. The pool stays busy, so that later calls run alone.
; If the pool is already busy, a call is in progress, so this must be process exit, which unmaps nothing.
define void @stop_pool() nounwind {
entry:
  %was = atomicrmw xchg ptr @busy, i64 1 acquire
  %free = icmp eq i64 %was, 0
  br i1 %free, label %dismiss, label %done
dismiss:
  store atomic i64 1, ptr @dismissed seq_cst, align 8
  call void @announce()
  %workers = load i64, ptr @workers
  br label %count
count:
  %joined = phi i64 [ 0, %dismiss ], [ %next, %join ]
  %more = icmp ult i64 %joined, %workers
  br i1 %more, label %join, label %done
join:
  %thread.at = getelementptr ptr, ptr @threads, i64 %joined
  %thread = load ptr, ptr %thread.at
  call i32 @pthread_join(ptr %thread, ptr null)
  %next = add i64 %joined, 1
  br label %count
done:
  ret void
}

declare i32 @atexit(ptr)
declare i32 @pthread_atfork(ptr, ptr, ptr)
declare i32 @pthread_join(ptr, ptr)
declare i32 @posix_memalign(ptr, i64, i64)
declare void @free(ptr)
declare i64 @llvm.umin.i64(i64, i64)
