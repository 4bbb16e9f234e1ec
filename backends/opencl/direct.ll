; A whole call on device arrays: it checks them, makes the results, and runs the plan of `entry.ll`.
; It keeps the GIL, and gives None for anything but plain arrays on one in-order queue. `binding.py` writes its records.

; the plan, its inputs, the temporaries' generation now and in the plan's values, the queue's list of its last event,
; its lock's `locked`, and the Python objects below; a %slot for each array follows
%direct = type { ptr, i64, ptr, ptr, ptr, ptr, [$objects x ptr] }
; shape, strides, dtype, another dtype that will do; for a result, its attributes, its bytes and what allocates those
%slot = type { ptr, ptr, ptr, ptr, ptr, ptr, ptr }

define internal ptr @object(ptr %direct, i64 %which) {
  %at = getelementptr %direct, ptr %direct, i64 0, i32 6, i64 %which
  %object = load ptr, ptr %at
  ret ptr %object
}

define internal i1 @has_type(ptr %direct, ptr %value, i64 %which) {
  %type.at = getelementptr i8, ptr %value, i64 $type_offset
  %type = load ptr, ptr %type.at
  %wanted = call ptr @object(ptr %direct, i64 %which)
  %result = icmp eq ptr %type, %wanted
  ret i1 %result
}

; A borrowed reference to a device array's attributes.
define internal ptr @fields(ptr %array) {
  %fields = call ptr @PyObject_GenericGetDict(ptr %array, ptr null)
  call void @Py_DecRef(ptr %fields)
  ret ptr %fields
}

; A borrowed reference to one of them, or to None.
define internal ptr @field(ptr %direct, ptr %fields, i64 %which) {
  %name = call ptr @object(ptr %direct, i64 %which)
  %value = call ptr @PyDict_GetItem(ptr %fields, ptr %name)
  %none = call ptr @object(ptr %direct, i64 $None)
  %is.absent = icmp eq ptr %value, null
  %result = select i1 %is.absent, ptr %none, ptr %value
  ret ptr %result
}

define internal i1 @field_equals(ptr %direct, ptr %fields, i64 %which, ptr %wanted) {
  %value = call ptr @field(ptr %direct, ptr %fields, i64 %which)
  %answer = call i32 @PyObject_RichCompareBool(ptr %value, ptr %wanted, i32 2)
  %result = icmp eq i32 %answer, 1
  ret i1 %result
}

define internal void @set_field(ptr %direct, ptr %fields, i64 %which, ptr %value) {
  %name = call ptr @object(ptr %direct, i64 %which)
  call i32 @PyDict_SetItem(ptr %fields, ptr %name, ptr %value)
  ret void
}

; The OpenCL handle of one of pyopencl's objects, or null.
define internal ptr @handle(ptr %direct, ptr %value) {
entry:
  %name = call ptr @object(ptr %direct, i64 $int_ptr)
  %number = call ptr @PyObject_GetAttr(ptr %value, ptr %name)
  %is.absent = icmp eq ptr %number, null
  br i1 %is.absent, label %absent, label %found
found:
  %handle = call ptr @PyLong_AsVoidPtr(ptr %number)
  call void @Py_DecRef(ptr %number)
  ret ptr %handle
absent:
  call void @PyErr_Clear()
  ret ptr null
}

; Null unless it is a buffer. Shared virtual memory is none.
define internal ptr @buffer_handle(ptr %direct, ptr %data) {
entry:
  %is.plain = call i1 @has_type(ptr %direct, ptr %data, i64 $Buffer)
  %is.pooled = call i1 @has_type(ptr %direct, ptr %data, i64 $PooledBuffer)
  %is.buffer = or i1 %is.plain, %is.pooled
  br i1 %is.buffer, label %buffer, label %other
buffer:
  %handle = call ptr @handle(ptr %direct, ptr %data)
  ret ptr %handle
other:
  ret ptr null
}

; Whether each event is on this queue, which orders it before the call, or is complete.
define internal i1 @need_no_wait(ptr %direct, ptr %events, ptr %queue) {
entry:
  %home.at = alloca ptr
  %status.at = alloca i32
  %is.list = call i1 @has_type(ptr %direct, ptr %events, i64 $list)
  br i1 %is.list, label %list, label %no
list:
  %count = call i64 @PyList_Size(ptr %events)
  br label %each
each:
  %number = phi i64 [ 0, %list ], [ %next, %home ], [ %next, %status ]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %event, label %yes
event:
  %next = add i64 %number, 1
  %object = call ptr @PyList_GetItem(ptr %events, i64 %number)
  %handle = call ptr @handle(ptr %direct, ptr %object)
  %is.other = icmp eq ptr %handle, null
  br i1 %is.other, label %no, label %home
home:
  store ptr null, ptr %home.at
  call i32 @clGetEventInfo(ptr %handle, i32 $COMMAND_QUEUE, i64 8, ptr %home.at, ptr null)
  %found = load ptr, ptr %home.at
  %is.own = icmp eq ptr %found, %queue
  br i1 %is.own, label %each, label %status
status:
  store i32 1, ptr %status.at
  call i32 @clGetEventInfo(ptr %handle, i32 $COMMAND_EXECUTION_STATUS, i64 4, ptr %status.at, ptr null)
  %state = load i32, ptr %status.at
  %is.complete = icmp eq i32 %state, 0
  br i1 %is.complete, label %each, label %no
yes:
  ret i1 true
no:
  ret i1 false
}

; The handle of a given array's buffer, or null unless the array fits its slot.
define internal ptr @fit(ptr %direct, ptr %array, ptr %slot.at, ptr %commands, ptr %queue) {
entry:
  %slot = load %slot, ptr %slot.at
  %is.array = call i1 @has_type(ptr %direct, ptr %array, i64 $Array)
  br i1 %is.array, label %place, label %misfit
place:
  %fields = call ptr @fields(ptr %array)
  %shape = extractvalue %slot %slot, 0
  %strides = extractvalue %slot %slot, 1
  %zero = call ptr @object(ptr %direct, i64 $zero)
  %own.commands = call ptr @field(ptr %direct, ptr %fields, i64 $queue)
  %queue.fits = icmp eq ptr %own.commands, %commands
  %shape.fits = call i1 @field_equals(ptr %direct, ptr %fields, i64 $shape, ptr %shape)
  %strides.fit = call i1 @field_equals(ptr %direct, ptr %fields, i64 $strides, ptr %strides)
  %offset.fits = call i1 @field_equals(ptr %direct, ptr %fields, i64 $offset, ptr %zero)
  %first = and i1 %queue.fits, %shape.fits
  %second = and i1 %strides.fit, %offset.fits
  %all = and i1 %first, %second
  br i1 %all, label %usual, label %misfit
usual:
  %dtype = extractvalue %slot %slot, 2
  %is.usual = call i1 @field_equals(ptr %direct, ptr %fields, i64 $dtype, ptr %dtype)
  br i1 %is.usual, label %order, label %other
other:
  %other.dtype = extractvalue %slot %slot, 3
  %is.other = call i1 @field_equals(ptr %direct, ptr %fields, i64 $dtype, ptr %other.dtype)
  br i1 %is.other, label %order, label %misfit
order:
  %events = call ptr @field(ptr %direct, ptr %fields, i64 $events)
  %is.ordered = call i1 @need_no_wait(ptr %direct, ptr %events, ptr %queue)
  br i1 %is.ordered, label %fits, label %misfit
fits:
  %data = call ptr @field(ptr %direct, ptr %fields, i64 $base_data)
  %handle = call ptr @buffer_handle(ptr %direct, ptr %data)
  ret ptr %handle
misfit:
  ret ptr null
}

; Whether the handle at this position is no sub-buffer's and, if it is an output's, differs from all before it.
define internal i1 @is_apart(ptr %handles, i64 %position, i1 %is.output) {
entry:
  %parent.at = alloca ptr
  %handle.at = getelementptr ptr, ptr %handles, i64 %position
  %handle = load ptr, ptr %handle.at
  store ptr null, ptr %parent.at
  call i32 @clGetMemObjectInfo(ptr %handle, i32 $ASSOCIATED_MEMOBJECT, i64 8, ptr %parent.at, ptr null)
  %parent = load ptr, ptr %parent.at
  %is.whole = icmp eq ptr %parent, null
  %count = select i1 %is.output, i64 %position, i64 0
  br i1 %is.whole, label %each, label %no
each:
  %number = phi i64 [ 0, %entry ], [ %next, %compare ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %compare, label %yes
compare:
  %other.at = getelementptr ptr, ptr %handles, i64 %number
  %other = load ptr, ptr %other.at
  %next = add i64 %number, 1
  %is.same = icmp eq ptr %other, %handle
  br i1 %is.same, label %no, label %each
yes:
  ret i1 true
no:
  ret i1 false
}

; Appends a new array to the results, and returns its buffer's handle. If that is null, an exception may be set.
define internal ptr @add_result(ptr %direct, ptr %results, ptr %slot.at, ptr %commands, ptr %allocator) {
entry:
  %slot = load %slot, ptr %slot.at
  %layout = extractvalue %slot %slot, 4
  %bytes = extractvalue %slot %slot, 5
  %allocate = extractvalue %slot %slot, 6
  %none = call ptr @object(ptr %direct, i64 $None)
  %has.none = icmp eq ptr %allocator, %none
  %function = select i1 %has.none, ptr %allocate, ptr %allocator
  %data = call ptr @PyObject_CallOneArg(ptr %function, ptr %bytes)
  %has.failed = icmp eq ptr %data, null
  br i1 %has.failed, label %fail, label %assemble
assemble:
  %fields = call ptr @PyDict_Copy(ptr %layout)
  %events = call ptr @PyList_New(i64 0)
  call void @set_field(ptr %direct, ptr %fields, i64 $queue, ptr %commands)
  call void @set_field(ptr %direct, ptr %fields, i64 $base_data, ptr %data)
  call void @set_field(ptr %direct, ptr %fields, i64 $allocator, ptr %allocator)
  call void @set_field(ptr %direct, ptr %fields, i64 $events, ptr %events)
  %type = call ptr @object(ptr %direct, i64 $Array)
  %array = call ptr @PyType_GenericNew(ptr %type, ptr null, ptr null)
  call i32 @PyObject_GenericSetDict(ptr %array, ptr %fields, ptr null)
  call i32 @PyList_Append(ptr %results, ptr %array)
  %handle = call ptr @buffer_handle(ptr %direct, ptr %data)
  call void @Py_DecRef(ptr %array)
  call void @Py_DecRef(ptr %events)
  call void @Py_DecRef(ptr %fields)
  call void @Py_DecRef(ptr %data)
  ret ptr %handle
fail:
  ret ptr null
}

; Whether the plan's temporaries are still the queue's, and no other thread is using those.
define internal i1 @is_ready(ptr %direct) {
  %record = load { ptr, i64, ptr, ptr, ptr, ptr }, ptr %direct
  %now.at = extractvalue { ptr, i64, ptr, ptr, ptr, ptr } %record, 2
  %then.at = extractvalue { ptr, i64, ptr, ptr, ptr, ptr } %record, 3
  %locked = extractvalue { ptr, i64, ptr, ptr, ptr, ptr } %record, 5
  %now = load i64, ptr %now.at
  %then = load i64, ptr %then.at
  %is.current = icmp eq i64 %now, %then
  %answer = call ptr @PyObject_CallNoArgs(ptr %locked)
  %false = call ptr @object(ptr %direct, i64 $False)
  %is.free = icmp eq ptr %answer, %false
  call void @Py_DecRef(ptr %answer)
  %result = and i1 %is.current, %is.free
  ret i1 %result
}

; Makes the event the only one of the queue's list, and of each result's.
define internal void @hand_out(ptr %direct, i64 %handle, ptr %results) {
entry:
  %given = alloca [2 x ptr]
  %second.at = getelementptr ptr, ptr %given, i64 1
  %number = call ptr @PyLong_FromLongLong(i64 %handle)
  %false = call ptr @object(ptr %direct, i64 $False)
  store ptr %number, ptr %given
  store ptr %false, ptr %second.at
  %wrap = call ptr @object(ptr %direct, i64 $from_int_ptr)
  %event = call ptr @PyObject_Vectorcall(ptr %wrap, ptr %given, i64 2, ptr null)
  call void @Py_DecRef(ptr %number)
  %list = call ptr @PyList_New(i64 1)
  call i32 @PyList_SetItem(ptr %list, i64 0, ptr %event)
  %last.at = getelementptr %direct, ptr %direct, i64 0, i32 4
  %last = load ptr, ptr %last.at
  call i32 @PyList_SetSlice(ptr %last, i64 0, i64 4294967296, ptr %list)
  %count = call i64 @PyList_Size(ptr %results)
  br label %each
each:
  %position = phi i64 [ 0, %entry ], [ %next, %result ]
  %more = icmp slt i64 %position, %count
  br i1 %more, label %result, label %done
result:
  %array = call ptr @PyList_GetItem(ptr %results, i64 %position)
  %fields = call ptr @fields(ptr %array)
  %events = call ptr @field(ptr %direct, ptr %fields, i64 $events)
  call i32 @PyList_SetSlice(ptr %events, i64 0, i64 4294967296, ptr %list)
  %next = add i64 %position, 1
  br label %each
done:
  call void @Py_DecRef(ptr %list)
  ret void
}

; A METH_FASTCALL function. %self is a tuple of the records and what they point to. The arguments are the plan's inputs,
; and its outputs or none of them. It returns a list of the outputs. After a failure, the checked path finds the cause.
define ptr @call_direct(ptr %self, ptr %given, i64 %given.count) {
entry:
  %bytes = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %direct = call ptr @PyBytes_AsString(ptr %bytes)
  %head = load { ptr, i64 }, ptr %direct
  %words = extractvalue { ptr, i64 } %head, 0
  %inputs = extractvalue { ptr, i64 } %head, 1
  %slots = getelementptr %direct, ptr %direct, i64 1
  %plan = load %plan, ptr %words
  %queue = extractvalue %plan %plan, 0
  %arrays = extractvalue %plan %plan, 2
  %values = extractvalue %plan %plan, 3
  %handles = alloca ptr, i64 %arrays
  %results = call ptr @PyList_New(i64 0)
  %has.outputs = icmp eq i64 %given.count, %arrays
  %has.inputs = icmp eq i64 %given.count, %inputs
  %is.counted = or i1 %has.outputs, %has.inputs
  %is.ready = call i1 @is_ready(ptr %direct)
  %may.start = and i1 %is.counted, %is.ready
  br i1 %may.start, label %start, label %refuse
start:
  %first = load ptr, ptr %given
  %is.array = call i1 @has_type(ptr %direct, ptr %first, i64 $Array)
  br i1 %is.array, label %first.fits, label %refuse
first.fits:
  %fields = call ptr @fields(ptr %first)
  %commands = call ptr @field(ptr %direct, ptr %fields, i64 $queue)
  %allocator = call ptr @field(ptr %direct, ptr %fields, i64 $allocator)
  br label %each
each:
  %position = phi i64 [ 0, %first.fits ], [ %next, %kept ], [ %next, %apart ], [ %next, %output ]
  %more = icmp ult i64 %position, %arrays
  br i1 %more, label %choose, label %enqueue
choose:
  %next = add i64 %position, 1
  %slot = getelementptr %slot, ptr %slots, i64 %position
  %is.given = icmp ult i64 %position, %given.count
  br i1 %is.given, label %check, label %make
check:
  %array.at = getelementptr ptr, ptr %given, i64 %position
  %array = load ptr, ptr %array.at
  %checked = call ptr @fit(ptr %direct, ptr %array, ptr %slot, ptr %commands, ptr %queue)
  br label %keep
make:
  %made = call ptr @add_result(ptr %direct, ptr %results, ptr %slot, ptr %commands, ptr %allocator)
  br label %keep
keep:
  %handle = phi ptr [ %checked, %check ], [ %made, %make ]
  %handle.at = getelementptr ptr, ptr %handles, i64 %position
  store ptr %handle, ptr %handle.at
  %misfit = icmp eq ptr %handle, null
  br i1 %misfit, label %refuse, label %kept
kept:
  br i1 %has.outputs, label %overlap, label %each
overlap:
  %is.output = icmp uge i64 %position, %inputs
  %is.apart = call i1 @is_apart(ptr %handles, i64 %position, i1 %is.output)
  br i1 %is.apart, label %apart, label %refuse
apart:
  br i1 %is.output, label %output, label %each
output:
  %out.at = getelementptr ptr, ptr %given, i64 %position
  %out = load ptr, ptr %out.at
  call i32 @PyList_Append(ptr %results, ptr %out)
  br label %each
enqueue:
  %is.still.ready = call i1 @is_ready(ptr %direct) ; an allocator may have let another thread run
  br i1 %is.still.ready, label %run, label %refuse
run:
  %array.bytes = mul i64 %arrays, 8
  call ptr @memcpy(ptr %values, ptr %handles, i64 %array.bytes)
  %event = call i64 @run_plan(ptr %words, ptr null, i32 0, ptr null)
  %has.run = icmp sgt i64 %event, 0
  br i1 %has.run, label %succeed, label %refuse
succeed:
  call void @hand_out(ptr %direct, i64 %event, ptr %results)
  ret ptr %results
refuse:
  call void @Py_DecRef(ptr %results)
  %raised = call ptr @PyErr_Occurred()
  %is.clean = icmp eq ptr %raised, null
  br i1 %is.clean, label %none, label %raise
none:
  %none.object = call ptr @object(ptr %direct, i64 $None)
  call void @Py_IncRef(ptr %none.object)
  ret ptr %none.object
raise:
  ret ptr null
}

declare i32 @clGetEventInfo(ptr, i32, i64, ptr, ptr)
declare i32 @clGetMemObjectInfo(ptr, i32, i64, ptr, ptr)
declare ptr @PyDict_Copy(ptr)
declare ptr @PyDict_GetItem(ptr, ptr)
declare i32 @PyDict_SetItem(ptr, ptr, ptr)
declare void @PyErr_Clear()
declare ptr @PyErr_Occurred()
declare ptr @PyList_GetItem(ptr, i64)
declare ptr @PyList_New(i64)
declare i32 @PyList_SetItem(ptr, i64, ptr)
declare i32 @PyList_SetSlice(ptr, i64, i64, ptr)
declare i64 @PyList_Size(ptr)
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare ptr @PyObject_GenericGetDict(ptr, ptr)
declare i32 @PyObject_GenericSetDict(ptr, ptr, ptr)
declare ptr @PyObject_GetAttr(ptr, ptr)
declare i32 @PyObject_RichCompareBool(ptr, ptr, i32)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @PyType_GenericNew(ptr, ptr, ptr)
declare void @Py_IncRef(ptr)
