"""A MuJoCo env of a user's own, with a bit of everything that a picture can depend on."""

from functools import cache

import gymnasium
import mujoco
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv

MODEL = """
<mujoco>
  <option timestep="0.01"/>
  <visual><quality shadowsize="256" offsamples="0" numslices="8" numstacks="6"/></visual>
  <asset>
    <texture name="tiles" type="2d" builtin="checker" width="64" height="64" rgb1=".2 .3 .4" rgb2=".8 .8 .8"/>
    <texture type="skybox" builtin="gradient" width="16" rgb1=".6 .8 1" rgb2="0 0 0"/>
    <material name="floor" texture="tiles" texrepeat="3 3"/>
    <material name="paint" rgba="1 .5 0 1"/>
    <mesh name="spike" vertex="0 0 0  .3 0 0  0 .3 0  0 0 .5"/>
    <hfield name="hill" nrow="3" ncol="3" size=".3 .3 .3 .01" elevation="0 0 0 0 1 0 0 0 0"/>
  </asset>
  <worldbody>
    <light pos="0 -1 3"/>
    <camera name="side" pos="0 -2.5 1" xyaxes="1 0 0 0 .3 1"/>
    <geom name="floor" type="plane" size="2 2 .1" material="floor"/>
    <geom type="hfield" hfield="hill" pos="-.8 .5 0"/>
    <site name="goal" pos=".7 0 .5" size=".08" rgba="1 0 0 1"/>
    <site name="hook" pos="0 0 1.2"/>
    <body name="marker" mocap="true" pos="-.7 0 .8"><geom size=".07" contype="0" conaffinity="0"/></body>
    <body pos="0 0 .8">
      <joint name="shoulder" axis="0 1 0" damping=".1"/>
      <geom name="arm" type="capsule" fromto="0 0 0 .4 0 0" size=".05" material="paint"/>
      <site name="elbow" pos=".4 0 0"/>
    </body>
    <body pos=".3 -.5 .3"><freejoint/><geom type="mesh" mesh="spike" rgba="0 1 0 1"/></body>
  </worldbody>
  <tendon><spatial width=".01" rgba="0 0 1 1"><site site="hook"/><site site="elbow"/></spatial></tendon>
  <actuator><motor joint="shoulder" gear="5" ctrlrange="-1 1"/></actuator>
</mujoco>
"""


class Workshop(MujocoEnv):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, folder, model=MODEL, render_mode="rgb_array"):
        (path := folder / "workshop.xml").write_text(model)
        space = gymnasium.spaces.Box(-np.inf, np.inf, (15,), np.float64)
        super().__init__(str(path), 3, space, render_mode, 96, 96, camera_name="side")
        self.effort = 1.0

    def _get_obs(self):
        return self.state_vector()

    def reset_model(self):
        self.set_state(self.init_qpos, self.np_random.uniform(-1, 1, self.model.nv))
        return self._get_obs()

    def step(self, action):
        self.do_simulation(action * self.effort, self.frame_skip)
        return self._get_obs(), float(self.data.qpos[0]), False, False, {}


@cache
def _gl_context():
    """It is kept, because OSMesa takes a third of a second to compile a new one's shaders."""
    return mujoco.GLContext(96, 96)


def picture(env):
    """What the model shows now. A renderer that is kept would go on with its first textures."""
    model, data = env.unwrapped.model, env.unwrapped.data
    _gl_context().make_current()
    camera, scene = mujoco.MjvCamera(), mujoco.MjvScene(model, 100)
    camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.camera("side").id
    everything = mujoco.mjtCatBit.mjCAT_ALL
    mujoco.mjv_updateScene(model, data, mujoco.MjvOption(), None, camera, everything, scene)
    context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_150)
    viewport, pixels = mujoco.MjrRect(0, 0, 96, 96), np.empty((96, 96, 3), np.uint8)
    mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
    mujoco.mjr_render(viewport, scene, context)
    mujoco.mjr_readPixels(pixels, None, viewport, context)
    context.free()
    return pixels[::-1]


def differing_pixels(first, second):
    return int((np.abs(first.astype(int) - second).max(-1) > 8).sum())
