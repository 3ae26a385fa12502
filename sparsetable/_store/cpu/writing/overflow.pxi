# A quick proof that a step cannot overflow. Where it fails, the step is tried to see.
#
# Uses: rows/row, writing/update


cdef double[4] LARGEST = [65504, 3.3895313892515355e38, FLT_MAX, DBL_MAX]  # from FLOAT16 on


cdef inline double largest_finite(Element element) noexcept:
    return LARGEST[<int>element - <int>FLOAT16]


cdef inline double normalised(double eps, double width) noexcept:
    """Bounds g / (sqrt(sum) + eps), where the sum holds g**2 / width unless that underflowed."""
    return sqrt(width) * (2 + 1e-22 / (eps or 1e-23))


cdef bint fits(const Update* job, Row row, double g, double w, double s) noexcept:
    """Whether gradients, values and states no larger than g, w and s give a finite result."""
    cdef const double* settings = &job.settings[0]
    cdef double lr = settings[0], width = row.width if job.formula == ROWWISE_ADAGRAD else 1
    cdef double work, value, ratio, eps, beta, l2, stiffness  # the first bounds every intermediate
    cdef int k
    g += job.weight_decay * w
    if job.formula == SGD:
        work, value = g, w + lr * g
    elif job.formula == MOMENTUM:
        work = (1 + settings[1]) * (g + settings[1] * s)
        value = w + lr * work
    elif job.formula == ADAGRAD or job.formula == ROWWISE_ADAGRAD:
        eps = settings[1]
        work, value = s + width * g * g + lr / (eps or 1e-23), w + lr * normalised(eps, width)
    elif job.formula == ADAM:
        eps = settings[3]
        ratio = (g + s) / eps if eps > 1e-37 else INFINITY
        work = g + s + g * g + ratio
        if job.ratio_limit:  # the last term is for squares that underflowed
            ratio = min(ratio, job.ratio_limit + 1e-15 / eps)
        value = w * fabs(settings[4]) + lr * ratio
    else:
        beta, l2 = settings[1], settings[3]
        stiffness = (beta + sqrt(s + g * g)) / lr + l2 if lr else 0
        work = s + g * g + g + (w + 1) * stiffness + settings[2]
        value = w + lr * normalised(beta + l2 * lr, 1)
    # Sums rather than max(), so that a NaN is passed on and fails the test.
    work += job.weight_decay
    for k in range(5):
        work += fabs(settings[k])
    return (
        work < largest_finite(widened(row).element) / 16 and value < largest_finite(row.element) / 2
    )


def surely_fits(rule, layout, double gradient, double value, double state):
    """`fits`, for rows that are elsewhere."""
    cdef Update job
    set_rule(&job, rule)
    return fits(&job, row_of(layout.dtype, layout.width), gradient, value, state)
