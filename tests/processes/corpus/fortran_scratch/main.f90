! This follows a wave on a string, keeps its history in a direct-access scratch file, and reads that back.
program wave
  implicit none
  integer, parameter :: n = 4000
  real(8) :: u(n), v(n)
  integer :: i, frame, step
  u = [(1 / (1 + ((i - 1300) / 90d0)**2) + 1d-3 * sin(i * 1d-2), i = 1, n)]
  v = 0
  open (11, status='scratch', access='direct', recl=8 * n)
  open (12, file='energy.txt')
  do frame = 1, 40
    do step = 1, 16000
      v(2:n - 1) = v(2:n - 1) + 0.2d0 * (u(1:n - 2) - 2 * u(2:n - 1) + u(3:n))
      u = u + v
    end do
    write (11, rec=frame) u
    write (12, *) frame, sum(v * v)
    print *, 'frame', frame, maxval(u)
    flush (6)
  end do
  do frame = 40, 1, -1
    read (11, rec=frame) u
    write (12, *) frame, sum(u)
  end do
end program
