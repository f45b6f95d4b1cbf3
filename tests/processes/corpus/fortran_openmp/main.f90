! Three OpenMP threads integrate the orbits of a star cluster.
program cluster
  implicit none
  integer, parameter :: n = 600
  real(8) :: x(3, n), v(3, n), d(3), a(3)
  integer :: i, j, step
  do i = 1, n
    x(:, i) = [sin(1.1d0 * i), cos(2.3d0 * i), sin(3.7d0 * i)]
  end do
  v = 0
  do step = 1, 200
    !$omp parallel do num_threads(3) private(j, d, a) schedule(dynamic, 20)
    do i = 1, n
      a = 0
      do j = 1, n
        d = x(:, j) - x(:, i)
        a = a + d / (sum(d * d) + 1d-2)**1.5d0
      end do
      v(:, i) = v(:, i) + 1d-2 * a / n
    end do
    x = x + 1d-2 * v
    if (mod(step, 5) == 0) then
      print '(a, i5, es26.17)', 'step', step, sum(v * v)
      flush (6)
    end if
  end do
  open (10, file='stars.dat', form='unformatted')
  write (10) x, v
  close (10)
end program
