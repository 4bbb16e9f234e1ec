; The function that Python calls to enqueue a Plan. `binding.py` writes the plan as records of 64-bit words.

; queue, it is in order, arrays, values, releases the GIL, the word that says whose arguments the kernels hold,
; that word's value for this plan or else 0, words of steps
%plan = type { ptr, i64, i64, ptr, i64, ptr, i64, i64 }
; 0, kernel, owner, it ends the plan, rank, global size, local size or zeros, arguments that are the call's, all arguments
%launch = type { i64, ptr, i64, i64, i64, [2 x i64], [2 x i64], i64, i64 }
%argument = type { i64, i64, i64 }              ; position, bytes, index among the values
%copy = type { i64, i64, i64, i64, i64, i64 }   ; 1, bytes, then the source's index and step, and the target's
%block = type { i64, i64, i64, i64, i64 }       ; 2, most iterations, the flag's index, its value to stop at or else 2, words of steps

; queue, values, the events that the next command waits for and their count, the latest event, the first error,
; each command waits for the previous one, every argument is set, a list for each launch's owner and event or null
%run = type { ptr, ptr, ptr, i32, ptr, i32, i1, i1, ptr }

define internal i1 @failed(ptr %run, i32 %status) {
  %error.at = getelementptr %run, ptr %run, i64 0, i32 5
  store i32 %status, ptr %error.at
  %bad = icmp ne i32 %status, 0
  ret i1 %bad
}

; Returns what a command is given: the queue, the count of events to wait for, and those events.
define internal { ptr, i32, ptr } @order(ptr %run) {
  %state = load %run, ptr %run
  %queue = extractvalue %run %state, 0
  %events = extractvalue %run %state, 2
  %count = extractvalue %run %state, 3
  %none = icmp eq i32 %count, 0
  %list = select i1 %none, ptr null, ptr %events
  %first = insertvalue { ptr, i32, ptr } poison, ptr %queue, 0
  %second = insertvalue { ptr, i32, ptr } %first, i32 %count, 1
  %third = insertvalue { ptr, i32, ptr } %second, ptr %list, 2
  ret { ptr, i32, ptr } %third
}

; Returns %slot if the command needs an event, else null. An event costs about as much as a launch.
define internal ptr @event_slot(ptr %run, i1 %ends, ptr %slot) {
  store ptr null, ptr %slot
  %state = load %run, ptr %run
  %chains = extractvalue %run %state, 6
  %log = extractvalue %run %state, 8
  %logs = icmp ne ptr %log, null
  %either = or i1 %chains, %logs
  %needed = or i1 %either, %ends
  %result = select i1 %needed, ptr %slot, ptr null
  ret ptr %result
}

; Takes note of a command that has been enqueued, and of its event or null.
define internal void @enqueued(ptr %run, ptr %event) {
entry:
  %waits.at = getelementptr %run, ptr %run, i64 0, i32 2
  %count.at = getelementptr %run, ptr %run, i64 0, i32 3
  %latest.at = getelementptr %run, ptr %run, i64 0, i32 4
  %chains.at = getelementptr %run, ptr %run, i64 0, i32 6
  %earlier = load ptr, ptr %latest.at
  %chains = load i1, ptr %chains.at
  %count = zext i1 %chains to i32
  store ptr %event, ptr %latest.at
  store ptr %latest.at, ptr %waits.at
  store i32 %count, ptr %count.at
  %had.one = icmp ne ptr %earlier, null
  br i1 %had.one, label %release, label %done
release:
  call i32 @clReleaseEvent(ptr %earlier)
  br label %done
done:
  ret void
}

define internal void @append(ptr %list, i64 %number) {
  %object = call ptr @PyLong_FromLongLong(i64 %number)
  call i32 @PyList_Append(ptr %list, ptr %object)
  call void @Py_DecRef(ptr %object)
  ret void
}

; Each step returns the record after it, or null if the driver has failed.
define internal ptr @launch(ptr %record, ptr %run) {
entry:
  %event.at = alloca ptr
  %launch = load %launch, ptr %record
  %kernel = extractvalue %launch %launch, 1
  %owner = extractvalue %launch %launch, 2
  %ends.word = extractvalue %launch %launch, 3
  %rank.word = extractvalue %launch %launch, 4
  %group.width = extractvalue %launch %launch, 6, 0
  %varying = extractvalue %launch %launch, 7
  %all = extractvalue %launch %launch, 8
  %state = load %run, ptr %run
  %values = extractvalue %run %state, 1
  %sets.all = extractvalue %run %state, 7
  %log = extractvalue %run %state, 8
  %count = select i1 %sets.all, i64 %all, i64 %varying
  %arguments = getelementptr %launch, ptr %record, i64 1
  %following = getelementptr %argument, ptr %arguments, i64 %all
  br label %fill
fill:
  %number = phi i64 [ 0, %entry ], [ %next, %argument ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %argument, label %enqueue
argument:
  %argument.at = getelementptr %argument, ptr %arguments, i64 %number
  %recipe = load %argument, ptr %argument.at
  %position.word = extractvalue %argument %recipe, 0
  %bytes = extractvalue %argument %recipe, 1
  %which = extractvalue %argument %recipe, 2
  %position = trunc i64 %position.word to i32
  %value.at = getelementptr i64, ptr %values, i64 %which
  %set = call i32 @clSetKernelArg(ptr %kernel, i32 %position, i64 %bytes, ptr %value.at)
  %unset = call i1 @failed(ptr %run, i32 %set)
  %next = add i64 %number, 1
  br i1 %unset, label %fail, label %fill
enqueue:
  %order = call { ptr, i32, ptr } @order(ptr %run)
  %queue = extractvalue { ptr, i32, ptr } %order, 0
  %wait.count = extractvalue { ptr, i32, ptr } %order, 1
  %waits = extractvalue { ptr, i32, ptr } %order, 2
  %ends = icmp ne i64 %ends.word, 0
  %slot = call ptr @event_slot(ptr %run, i1 %ends, ptr %event.at)
  %rank = trunc i64 %rank.word to i32
  %global = getelementptr %launch, ptr %record, i64 0, i32 5
  %group.at = getelementptr %launch, ptr %record, i64 0, i32 6
  %any.group = icmp eq i64 %group.width, 0
  %group = select i1 %any.group, ptr null, ptr %group.at
  %status = call i32 @clEnqueueNDRangeKernel(ptr %queue, ptr %kernel, i32 %rank, ptr null, ptr %global, ptr %group, i32 %wait.count, ptr %waits, ptr %slot)
  %refused = call i1 @failed(ptr %run, i32 %status)
  br i1 %refused, label %fail, label %note
note:
  %event = load ptr, ptr %event.at
  call void @enqueued(ptr %run, ptr %event)
  %logs = icmp ne ptr %log, null
  br i1 %logs, label %keep, label %done
keep:
  %handle = ptrtoint ptr %event to i64
  call i32 @clRetainEvent(ptr %event)
  call void @append(ptr %log, i64 %owner)
  call void @append(ptr %log, i64 %handle)
  br label %done
done:
  ret ptr %following
fail:
  ret ptr null
}

define internal ptr @buffer(ptr %run, i64 %which) {
  %values.at = getelementptr %run, ptr %run, i64 0, i32 1
  %values = load ptr, ptr %values.at
  %buffer.at = getelementptr ptr, ptr %values, i64 %which
  %buffer = load ptr, ptr %buffer.at
  ret ptr %buffer
}

define internal ptr @copy(ptr %record, ptr %run, i64 %iteration) {
entry:
  %event.at = alloca ptr
  %copy = load %copy, ptr %record
  %bytes = extractvalue %copy %copy, 1
  %source.index = extractvalue %copy %copy, 2
  %source.step = extractvalue %copy %copy, 3
  %target.index = extractvalue %copy %copy, 4
  %target.step = extractvalue %copy %copy, 5
  %source = call ptr @buffer(ptr %run, i64 %source.index)
  %target = call ptr @buffer(ptr %run, i64 %target.index)
  %from = mul i64 %source.step, %iteration
  %to = mul i64 %target.step, %iteration
  %order = call { ptr, i32, ptr } @order(ptr %run)
  %queue = extractvalue { ptr, i32, ptr } %order, 0
  %wait.count = extractvalue { ptr, i32, ptr } %order, 1
  %waits = extractvalue { ptr, i32, ptr } %order, 2
  %slot = call ptr @event_slot(ptr %run, i1 false, ptr %event.at)
  %status = call i32 @clEnqueueCopyBuffer(ptr %queue, ptr %source, ptr %target, i64 %from, i64 %to, i64 %bytes, i32 %wait.count, ptr %waits, ptr %slot)
  %refused = call i1 @failed(ptr %run, i32 %status)
  br i1 %refused, label %fail, label %done
done:
  %event = load ptr, ptr %event.at
  call void @enqueued(ptr %run, ptr %event)
  %following = getelementptr %copy, ptr %record, i64 1
  ret ptr %following
fail:
  ret ptr null
}

; OpenCL 1.2 has no loop on the device, so the host enqueues each iteration, and reads the block's flag before it.
define internal ptr @repeat(ptr %record, ptr %run) {
entry:
  %byte.at = alloca i8
  %block = load %block, ptr %record
  %most = extractvalue %block %block, 1
  %flag.index = extractvalue %block %block, 2
  %stop = extractvalue %block %block, 3
  %words = extractvalue %block %block, 4
  %steps = getelementptr %block, ptr %record, i64 1
  %has.flag = icmp ne i64 %stop, 2
  br label %count
count:
  %iteration = phi i64 [ 0, %entry ], [ %next, %body ]
  %more = icmp slt i64 %iteration, %most
  br i1 %more, label %choose, label %done
choose:
  br i1 %has.flag, label %read, label %body
read:
  %flag = call ptr @buffer(ptr %run, i64 %flag.index)
  %order = call { ptr, i32, ptr } @order(ptr %run)
  %queue = extractvalue { ptr, i32, ptr } %order, 0
  %wait.count = extractvalue { ptr, i32, ptr } %order, 1
  %waits = extractvalue { ptr, i32, ptr } %order, 2
  %status = call i32 @clEnqueueReadBuffer(ptr %queue, ptr %flag, i32 1, i64 0, i64 1, ptr %byte.at, i32 %wait.count, ptr %waits, ptr null)
  %refused = call i1 @failed(ptr %run, i32 %status)
  br i1 %refused, label %fail, label %test
test:
  %byte = load i8, ptr %byte.at
  %truth = icmp ne i8 %byte, 0
  %value = zext i1 %truth to i64
  %stops = icmp eq i64 %value, %stop
  br i1 %stops, label %done, label %body
body:
  %ran = call i1 @run_steps(ptr %steps, i64 %words, ptr %run, i64 %iteration)
  %next = add i64 %iteration, 1
  br i1 %ran, label %count, label %fail
done:
  %following = getelementptr i64, ptr %steps, i64 %words
  ret ptr %following
fail:
  ret ptr null
}

define internal i1 @run_steps(ptr %first, i64 %words, ptr %run, i64 %iteration) {
entry:
  %end = getelementptr i64, ptr %first, i64 %words
  br label %next
next:
  %record = phi ptr [ %first, %entry ], [ %launched, %launch ], [ %copied, %copy ], [ %repeated, %block ]
  %is.sound = icmp ne ptr %record, null
  %is.inside = icmp ult ptr %record, %end
  %pending = and i1 %is.sound, %is.inside
  br i1 %pending, label %step, label %done
step:
  %kind = load i64, ptr %record
  switch i64 %kind, label %launch [ i64 1, label %copy  i64 2, label %block ]
launch:
  %launched = call ptr @launch(ptr %record, ptr %run)
  br label %next
copy:
  %copied = call ptr @copy(ptr %record, ptr %run, i64 %iteration)
  br label %next
block:
  %repeated = call ptr @repeat(ptr %record, ptr %run)
  br label %next
done:
  ret i1 %is.sound
}

; A plan that ends in no launch gets its event from a marker.
define internal void @mark(ptr %run) {
  %order = call { ptr, i32, ptr } @order(ptr %run)
  %queue = extractvalue { ptr, i32, ptr } %order, 0
  %wait.count = extractvalue { ptr, i32, ptr } %order, 1
  %waits = extractvalue { ptr, i32, ptr } %order, 2
  %latest.at = getelementptr %run, ptr %run, i64 0, i32 4
  %status = call i32 @clEnqueueMarkerWithWaitList(ptr %queue, i32 %wait.count, ptr %waits, ptr %latest.at)
  call i1 @failed(ptr %run, i32 %status)
  ret void
}

; Returns the handle of the plan's last event, or a negative status. The arrays' handles are already among its values.
define internal i64 @run_plan(ptr %words, ptr %waits, i32 %wait.count, ptr %log) {
entry:
  %run = alloca %run
  %plan = load %plan, ptr %words
  %queue = extractvalue %plan %plan, 0
  %in.order = extractvalue %plan %plan, 1
  %values = extractvalue %plan %plan, 3
  %holder.at = extractvalue %plan %plan, 5
  %identity = extractvalue %plan %plan, 6
  %step.words = extractvalue %plan %plan, 7
  %steps = getelementptr %plan, ptr %words, i64 1
  %chains = icmp eq i64 %in.order, 0
  %holder = load i64, ptr %holder.at
  %is.other = icmp ne i64 %holder, %identity
  %is.nobody = icmp eq i64 %holder, 0
  %sets.all = or i1 %is.other, %is.nobody
  %run.0 = insertvalue %run zeroinitializer, ptr %queue, 0
  %run.1 = insertvalue %run %run.0, ptr %values, 1
  %run.2 = insertvalue %run %run.1, ptr %waits, 2
  %run.3 = insertvalue %run %run.2, i32 %wait.count, 3
  %run.6 = insertvalue %run %run.3, i1 %chains, 6
  %run.7 = insertvalue %run %run.6, i1 %sets.all, 7
  %run.8 = insertvalue %run %run.7, ptr %log, 8
  store %run %run.8, ptr %run
  %ran = call i1 @run_steps(ptr %steps, i64 %step.words, ptr %run, i64 0)
  %latest.at = getelementptr %run, ptr %run, i64 0, i32 4
  %latest = load ptr, ptr %latest.at
  %has.none = icmp eq ptr %latest, null
  %marks = and i1 %ran, %has.none
  br i1 %marks, label %mark, label %answer
mark:
  call void @mark(ptr %run)
  br label %answer
answer:
  %ended = load %run, ptr %run
  %last = extractvalue %run %ended, 4
  %error = extractvalue %run %ended, 5
  %is.sound = icmp eq i32 %error, 0
  br i1 %is.sound, label %succeed, label %fail
succeed:
  store i64 %identity, ptr %holder.at
  %handle = ptrtoint ptr %last to i64
  ret i64 %handle
fail:
  store i64 0, ptr %holder.at
  call void @enqueued(ptr %run, ptr null)
  %status = sext i32 %error to i64
  ret i64 %status
}

; A METH_FASTCALL function. %self is a tuple of the plan's bytes and what they point to. The arguments are the log or
; None, the handle of each array's buffer, and the handles of the events to wait for. It returns what `run_plan` does.
define ptr @enqueue_plan(ptr %self, ptr %given, i64 %given.count) {
entry:
  %handles = alloca ptr, i64 %given.count
  %bytes = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %words = call ptr @PyBytes_AsString(ptr %bytes)
  %plan = load %plan, ptr %words
  %arrays = extractvalue %plan %plan, 2
  %values = extractvalue %plan %plan, 3
  %is.long = extractvalue %plan %plan, 4
  %log.object = load ptr, ptr %given
  %none = call ptr @PyTuple_GetItem(ptr %self, i64 1)
  %is.quiet = icmp eq ptr %log.object, %none
  %log = select i1 %is.quiet, ptr null, ptr %log.object
  %objects = getelementptr ptr, ptr %given, i64 1
  %count = sub i64 %given.count, 1
  br label %read
read:
  %number = phi i64 [ 0, %entry ], [ %next, %convert ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %convert, label %start
convert:
  %object.at = getelementptr ptr, ptr %objects, i64 %number
  %object = load ptr, ptr %object.at
  %handle = call ptr @PyLong_AsVoidPtr(ptr %object)
  %handle.at = getelementptr ptr, ptr %handles, i64 %number
  store ptr %handle, ptr %handle.at
  %next = add i64 %number, 1
  br label %read
start:
  %array.bytes = mul i64 %arrays, 8
  call ptr @memcpy(ptr %values, ptr %handles, i64 %array.bytes)
  %waits = getelementptr ptr, ptr %handles, i64 %arrays
  %wait.words = sub i64 %count, %arrays
  %wait.count = trunc i64 %wait.words to i32
  %long = icmp ne i64 %is.long, 0
  %unlocks = and i1 %long, %is.quiet
  br i1 %unlocks, label %unlock, label %enqueue
unlock:
  %saved = call ptr @PyEval_SaveThread()
  br label %enqueue
enqueue:
  %thread = phi ptr [ null, %start ], [ %saved, %unlock ]
  %result = call i64 @run_plan(ptr %words, ptr %waits, i32 %wait.count, ptr %log)
  br i1 %unlocks, label %relock, label %answer
relock:
  call void @PyEval_RestoreThread(ptr %thread)
  br label %answer
answer:
  %result.object = call ptr @PyLong_FromLongLong(i64 %result)
  ret ptr %result.object
}

declare ptr @memcpy(ptr, ptr, i64)
declare i32 @clSetKernelArg(ptr, i32, i64, ptr)
declare i32 @clEnqueueNDRangeKernel(ptr, ptr, i32, ptr, ptr, ptr, i32, ptr, ptr)
declare i32 @clEnqueueCopyBuffer(ptr, ptr, ptr, i64, i64, i64, i32, ptr, ptr)
declare i32 @clEnqueueReadBuffer(ptr, ptr, i32, i64, i64, ptr, i32, ptr, ptr)
declare i32 @clEnqueueMarkerWithWaitList(ptr, i32, ptr, ptr)
declare i32 @clRetainEvent(ptr)
declare i32 @clReleaseEvent(ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare i32 @PyList_Append(ptr, ptr)
declare void @Py_DecRef(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
