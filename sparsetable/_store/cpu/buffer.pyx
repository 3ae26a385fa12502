"""Memory that grows without being copied: the kernel moves its pages instead."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdlib cimport free
from libc.string cimport memcpy, memset
from posix.mman cimport (
    MADV_DONTNEED, MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ,
    PROT_WRITE, madvise, mmap, munmap,
)
from posix.stdlib cimport posix_memalign


cdef extern from * nogil:
    """
    #include <sys/mman.h>
    #if defined(__linux__) && !defined(ST_PORTABLE)
    #define CAN_MOVE_PAGES 1
    #define move_pages(from, size, room, to) \\
        mremap(from, size, room, MREMAP_MAYMOVE | ((to) ? MREMAP_FIXED : 0), to)
    #define want_huge_pages(at, size) madvise(at, size, MADV_HUGEPAGE)
    #else
    #define CAN_MOVE_PAGES 0
    #define move_pages(from, size, room, to) MAP_FAILED
    #define want_huge_pages(at, size)
    #endif
    """
    const bint CAN_MOVE_PAGES
    void* move_pages(void* start, size_t size, size_t room, void* to)
    void want_huge_pages(void* start, size_t size)


cdef enum:
    MAP_FROM = 256 << 10  # smaller buffers live on the heap, so many small tables stay cheap


cdef Py_ssize_t whole_pages(Py_ssize_t size) noexcept:
    return (size + HUGE_PAGE - 1) // HUGE_PAGE * HUGE_PAGE


cdef char* map_aligned(Py_ssize_t room, int access) noexcept:
    """Zeroed memory that starts on a huge page, or NULL."""
    # Between addresses aligned to a gigabyte, the kernel moves whole page tables at a time.
    cdef size_t align = 1 << 30 if access == PROT_NONE and room >= 1 << 29 else HUGE_PAGE
    cdef char* start = <char*>mmap(NULL, room + align, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    if start == MAP_FAILED:
        return NULL
    cdef size_t lead = -<size_t>start % align
    if lead:
        munmap(start, lead)
    munmap(start + lead + room, align - lead)
    return start + lead


cdef char* remap(char* data, Py_ssize_t size, Py_ssize_t room) noexcept:
    """The same pages at the start of a larger mapping, or NULL."""
    # An aligned destination keeps huge pages whole. Without one, any will do.
    cdef char* place = map_aligned(room, PROT_NONE)
    cdef void* moved = move_pages(data, size, room, place)
    if moved == MAP_FAILED and place:
        munmap(place, room)
        moved = move_pages(data, size, room, NULL)
    return <char*>(NULL if moved == MAP_FAILED else moved)


@cython.final
cdef class Buffer:
    """`size` bytes at `data`, aligned to a cache line. Bytes never written read as zero.

    The `room` beyond `size` is address space only, and costs no memory until it is written.
    """

    def __dealloc__(self):
        if self.mapped:
            munmap(self.data, self.room)
        elif self.room:
            free(self.data)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, self.lender is not None, flags)
        self.views += 1

    def __releasebuffer__(self, Py_buffer* view):
        self.views -= 1

    cdef Buffer resized(self, Py_ssize_t size):
        """This buffer with a new size; or a copy, where a view would dangle if it moved."""
        cdef Buffer copy
        if size > self.room and self.views:
            copy = new_buffer(max(size, self.room + self.room // 2), self.huge_from)
            copy.size = size
            memcpy(copy.data, self.data, self.size)
            return copy
        if size > self.room and not (self.make_room(max(size, self.room + self.room // 2))
                                     or self.make_room(size)):
            raise MemoryError(
                f"could not get {size / 2**20:,.1f} MiB of memory; the table is unchanged. "
                "Free some memory, erase rows, or use smaller batches."
            )
        if size < self.size:
            self.trim(size)
        elif self.mapped and self.size < self.huge_from <= size:
            want_huge_pages(self.data, self.room)
        self.size = size
        return self

    cdef bint make_room(self, Py_ssize_t room) noexcept:
        cdef char* data = NULL
        cdef bint mapped = room >= MAP_FROM
        if mapped:
            room = whole_pages(room)
        if self.mapped and CAN_MOVE_PAGES:
            data = remap(self.data, self.room, room)
            if not data:
                return False
        else:
            if mapped:
                data = map_aligned(room, PROT_READ | PROT_WRITE)
            elif posix_memalign(<void**>&data, 64, room) == 0:
                memset(data, 0, room)
            if not data:
                return False
            if self.size:
                memcpy(data, self.data, self.size)
            if self.mapped:
                munmap(self.data, self.room)
            else:
                free(self.data)
        self.data, self.room, self.mapped = data, room, mapped
        return True

    cdef void trim(self, Py_ssize_t size) noexcept:
        cdef Py_ssize_t keep = whole_pages(size)
        if not self.mapped or keep >= self.size:
            return
        if keep and 2 * keep < self.room and not self.views:
            munmap(self.data + keep, self.room - keep)
            self.room = keep
        else:
            madvise(self.data + keep, self.room - keep, MADV_DONTNEED)


cdef Buffer new_buffer(Py_ssize_t size, Py_ssize_t huge_from):
    """A zeroed buffer, which asks for huge pages once it has `huge_from` bytes."""
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.huge_from = huge_from
    return buffer.resized(size)


cdef Buffer borrow(array):
    """A read-only buffer over a contiguous array, such as a mapped file."""
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.data, buffer.size, buffer.lender = <char*><size_t>array.ctypes.data, array.nbytes, array
    return buffer


def map_file(int descriptor, Py_ssize_t size):
    """A read-only buffer over a file. Unlike Python's mmap, it keeps no descriptor open."""
    cdef Buffer buffer = Buffer.__new__(Buffer)
    cdef void* data = mmap(NULL, size, PROT_READ, MAP_SHARED, descriptor, 0)
    if data == MAP_FAILED:
        PyErr_SetFromErrno(OSError)
    want_huge_pages(data, size)
    buffer.data, buffer.mapped, buffer.lender = <char*>data, True, "a file"
    buffer.size = buffer.room = size
    return buffer
