/* Swings up and balances Gymnasium's Pendulum with an exported policy, and no Python.
 *
 *   symrl train sac Pendulum-v1 --hidden 64,64 --steps 15000 --out runs/small
 *   symrl export runs/small --out pendulum.h
 *   cc -std=c99 -O2 -I. examples/pendulum.c -lm -o balance && ./balance
 */
#include <math.h>
#include <stdio.h>

#include "pendulum.h"

int main(void) {
    const float gravity = 10, seconds = 0.05f, max_speed = 8;
    float angle = 3, speed = 0, worst = 0; /* an angle of 0 is upright */

    for (int step = 1; step <= 200; step++) {
        float observation[PENDULUM_OBSERVATION_SIZE] = {cosf(angle), sinf(angle), speed};
        float torque[PENDULUM_ACTION_SIZE];
        pendulum_act(observation, torque);

        speed += (1.5f * gravity * sinf(angle) + 3 * torque[0]) * seconds;
        speed = fmaxf(-max_speed, fminf(speed, max_speed));
        angle += speed * seconds;

        float degrees = atan2f(sinf(angle), cosf(angle)) * 57.29578f;
        if (step > 120) worst = fmaxf(worst, fabsf(degrees));
        if (step % 20 == 0) printf("%2d s: %6.1f degrees\n", step / 20, degrees);
    }
    printf("%s: within %.1f degrees of upright for the last 4 s\n",
           worst < 20 ? "Balanced" : "Fallen", worst);
    return worst < 20 ? 0 : 1;
}
